import numpy as np
import pytest
import torch

from hgclr_dist import Config, prepare, train
from hgclr_dist.artifacts.checkpoint import load_checkpoint
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.data.loader import BatchLoader
from hgclr_dist.runtime.ragged import compute_position_ids
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.model_builder import build_model
from hgclr_dist.training.resolved_run import ResolvedRun
from tests.support import samples


@pytest.mark.parametrize("model_type", samples.MODEL_TYPES)
def test_token_selector_learns_to_keep_keywords(config, encoders, model_type, tmp_path):
    source = samples.write_corpus(tmp_path / "source", (300, 20, 0), label_paths=samples.MANY_PATHS)
    model_settings = {"encoder": encoders[model_type]}
    dataset = prepare(Config.load(data=source, out=tmp_path / "data", model=model_settings))
    config = config.with_overrides(
        data=dataset.directory.url,
        model=model_settings,
        method=Config.load("wos").method.model_dump() | {"threshold": 0.2},
        train={"max_epochs": 12, "eval_every": 1000, "head_learning_rate": 3e-3},
    )
    train(config)

    directory = RunDirectory(StoragePath(config.out))
    model, _ = build_model(ResolvedRun.from_config(config, directory, dataset), dataset, torch.device("cpu"))
    _, tensor_groups = load_checkpoint(directory.checkpoint_root, pytest.fail)
    for name, initial_value in model.token_selector.named_parameters("token_selector"):
        assert not torch.equal(tensor_groups["weights"][name], initial_value), name
    model.load_state_dict(tensor_groups["weights"])

    views = []
    model.token_selector.register_forward_hook(lambda _module, _inputs, view: views.append(view))
    loader = BatchLoader(dataset, config.with_overrides(train={"batch_size": 200}).train, 64, rank=0, world_size=1)
    [batch] = loader.load_step(0).micro_batches
    model.eval()(batch)
    is_text = compute_position_ids(batch.lengths) > 0
    words = np.array(samples.VOCABULARY)[batch.input_ids][is_text]
    weights = views[0].weights.detach().numpy()[is_text]
    keyword_fraction = weights[np.isin(words, samples.KEYWORDS)].mean()
    filler_fraction = weights[np.isin(words, samples.FILLER_WORDS)].mean()
    assert keyword_fraction > 0.4  # It is 0.6 to 0.9 across seeds and CPUs, and a sixth for an untrained selector.
    assert keyword_fraction > 3 * filler_fraction
