import pickle

import pytest

from hgclr_dist import Config, UserError
from hgclr_dist.config.recipes import list_shipped_recipes


def test_explicit_default_value_survives_overrides(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("source: {dev_share: 0.1}\nmodel:\n")
    config = Config.load(recipe, train={"seed": 0}).with_overrides(source={"trim": False})
    config = pickle.loads(pickle.dumps(config.with_dotted_overrides({"train.batch_size": 8, "out": "run"})))
    assert config.source.model_fields_set == {"dev_share", "trim"}
    assert config.train.model_fields_set == {"seed", "batch_size"}
    assert not config.model.model_fields_set


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_shipped_recipe_by_path_equals_recipe_by_name(name):
    assert Config.load(list_shipped_recipes()[name]) == Config.load(name)


def test_recipe_with_base_by_relative_path_extends_base(monkeypatch):
    monkeypatch.chdir(list_shipped_recipes()["nyt"].parents[1])
    config = Config.load("configs/nyt.yaml")
    assert config.method.threshold == 0.005
    assert config.train == Config.load("wos").train != Config().train


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {max-steps: 5}", "no setting 'train.max-steps'. Did you mean 'train.max_steps'"),
        ("init-from: run", "no setting 'init-from'. Did you mean 'init_from'"),
        ("train: {batch_size: 0}", "train.batch_size cannot be 0"),
        ("base: absent", "base must be one of"),
        ("train: [", "not valid YAML"),
        ("- train", "must contain sections"),
    ],
)
def test_invalid_recipe_is_rejected_with_file_name(tmp_path, content, message):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(content)
    with pytest.raises(UserError, match=rf"recipe\.yaml.*{message}"):
        Config.load(recipe)
