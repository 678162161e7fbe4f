"""Training with each variant in the paper's ablations, and the paper's recipes."""

import pytest
import torch

from hgclr_dist import Config, prepare, train
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.commands.sweep import ABLATIONS
from hgclr_dist.config.recipes import list_shipped_recipes
from hgclr_dist.training.model_builder import build_model
from hgclr_dist.training.resolved_run import ResolvedRun
from tests.support import samples
from tests.support.workers import run_on_workers, train_under_torchrun

VARIANTS = ABLATIONS | {
    "random": {"method.positives": "random"},
    "random, zeroed": {"method.positives": "random", "method.view": "paper"},
}


def read_losses(run_directory):
    return [record["loss"] for record in samples.read_records(run_directory)]


@pytest.mark.parametrize("max_path_count", [1, 2])
def test_every_variant_learns_with_distinct_losses(config, tmp_path, max_path_count):
    """The linear probe is off, since it would reach a high score without any training step."""
    label_paths = samples.PATHS if max_path_count == 1 else samples.MANY_PATHS[:6]
    source = samples.write_corpus(tmp_path / "source", max_path_count=max_path_count, label_paths=label_paths)
    dataset = prepare(config.with_overrides(data=source, out=tmp_path / "dataset"))
    config = config.with_overrides(
        data=dataset.directory.url, train={"max_epochs": 4, "eval_every": 1000, "head_start": False}
    )
    loss_histories = set()
    for name, overrides in VARIANTS.items():
        result = train(config.with_dotted_overrides(overrides).with_overrides(out=tmp_path / name))
        assert result.scores["micro_f1"] > 0.9, name  # With a frozen encoder it is 0.5 to 0.65.
        loss_histories.add(tuple(read_losses(tmp_path / name)))
    assert len(loss_histories) == len(VARIANTS)


@pytest.mark.parametrize(
    ("variant", "zero_stage"), [("flat", 3), ("GAT", 3), ("adversarial", 2), ("random", 1), ("no names", 0)]
)
def test_variant_on_two_workers_in_micro_batches_matches_one_worker(config, tmp_path, variant, zero_stage):
    config = config.with_dotted_overrides(VARIANTS[variant])
    config = config.with_overrides(model={"dropout": 0.0}, train={"max_steps": 3, "head_start": True})
    train(config.with_overrides(out=tmp_path / "reference"))
    distributed_config = config.with_overrides(train={"micro_batch_size": 3}, cluster={"zero_stage": zero_stage})
    run_on_workers(2, train_under_torchrun, distributed_config)
    assert read_losses(tmp_path / "run") == pytest.approx(read_losses(tmp_path / "reference"), rel=1e-3)


def test_run_without_graphormer_biases_resumes_to_same_losses(config, tmp_path):
    config = config.with_overrides(method={"spatial": False, "edges": False}, train={"max_steps": 4, "decay": False})
    train(config.with_overrides(out=tmp_path / "reference"))
    train(config.with_overrides(train={"max_steps": 2}))
    assert train(config).step == 4
    assert read_losses(tmp_path / "run") == read_losses(tmp_path / "reference")


@pytest.mark.parametrize(
    ("max_path_count", "extra_word_count", "swap_weight", "has_swaps"),
    [(1, 64, None, True), (2, 64, None, False), (1, 0, None, False), (1, 0, 0.5, True), (1, 64, 0, False)],
)
def test_swapped_views_default_to_long_single_path_documents(
    config, tmp_path, max_path_count, extra_word_count, swap_weight, has_swaps
):
    documents = [
        document | {"text": document["text"] + " word0" * extra_word_count}
        for document in samples.generate_documents(100, max_path_count=max_path_count)
    ]
    config = config.with_overrides(out=tmp_path / "data", method={"swap_weight": swap_weight})
    dataset = prepare(config, documents)
    run = ResolvedRun.from_config(config, RunDirectory(dataset.directory / "run"), dataset)
    model, _ = build_model(run, dataset, torch.device("cpu"))
    assert (model.input_builder.swap_sampler is not None) == has_swaps


def test_shipped_recipes_are_distinct():
    recipes = list_shipped_recipes()
    assert len({Config.load(name) for name in recipes}) == len(recipes) == 5


@pytest.mark.parametrize(
    ("recipe", "threshold", "contrast_weight"), [("wos", 0.02, 0.1), ("nyt", 0.005, 0.3), ("rcv1", 0.005, 0.1)]
)
def test_paper_recipe_has_published_settings(recipe, threshold, contrast_weight):
    config = Config.load(recipe)
    method_settings = {"threshold": threshold, "contrast_weight": contrast_weight, "view": "paper", "loss": "bce"}
    train_settings = {"batch_size": 12, "learning_rate": 3e-5, "patience": 6, "head_start": False}
    assert config.method.model_dump(include=set(method_settings)) == method_settings
    assert config.train.model_dump(include=set(train_settings)) == train_settings
