import os
from pathlib import Path

import pytest
import torch.distributed as dist

from hgclr_dist import UserError, train
from tests.support import workers
from tests.support.processes import count_logged_steps

TWO_STEPS_PER_EPOCH = {"batch_size": 100, "max_epochs": None}


def train_and_compare_environment(config):
    """Train in a process without a group, and exit with an error if its environment has changed."""
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "DS_ACCELERATOR", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(name, None)
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    original_environment = dict(os.environ)
    for max_steps in (1, 2):  # The second call finds the process group of the first.
        train(config.with_overrides(train={"max_steps": max_steps}))
        assert dict(os.environ) == original_environment


def test_train_in_process_leaves_environment_unchanged(config):
    process = workers.CONTEXT.Process(target=train_and_compare_environment, args=(config,))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert count_logged_steps(config.out) == 2


def test_train_after_other_device_type_is_rejected(config, monkeypatch):
    train(config.with_overrides(train={"max_steps": 1}))
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    with pytest.raises(UserError, match="cannot switch to cpu"):
        train(config.with_overrides(train={"max_steps": 2}))


def test_train_max_steps_replaces_default_epoch_limit(config, capfd):
    config = config.with_overrides(train=TWO_STEPS_PER_EPOCH)
    train(config)
    assert "Up to 6 steps, set by the default of 3 epochs." in capfd.readouterr().err
    train(config)
    assert "3 epochs. To train further, pass --train.max-epochs or --train.max-steps." in capfd.readouterr().err

    config = config.with_overrides(train={"max_steps": 9})
    train(config)
    assert "Up to 9 steps, set by --train.max-steps." in capfd.readouterr().err
    assert count_logged_steps(config.out) == 9
    train(config)
    assert "9 steps, set by --train.max-steps. To train further, raise --train.max-steps." in capfd.readouterr().err
    train(config.with_overrides(train={"max_steps": 20, "max_epochs": 4}))
    assert "8 steps, set by --train.max-epochs. To train further, raise --train.max-epochs." in capfd.readouterr().err


def test_train_after_early_stop_names_patience(config, capfd):
    frozen_weights = {"learning_rate": 1e-12, "head_learning_rate": 1e-12}
    config = config.with_overrides(train={"eval_every": 1, "patience": 2, **frozen_weights})
    train(config)
    train(config)
    assert "stopped early after 2 evaluations" in capfd.readouterr().err
    assert count_logged_steps(config.out) == 3


def test_train_missing_report_is_rewritten_unless_checkpoints_are_missing(config):
    config = config.with_overrides(train={"max_steps": 1})
    result = train(config)
    Path(config.out, "report.html").unlink()
    assert train(config) == result
    Path(config.out, "checkpoints").rename(Path(config.out, "moved"))
    with pytest.raises(UserError, match="without its checkpoints"):
        train(config)
