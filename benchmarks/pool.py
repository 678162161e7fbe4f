"""The effect of the number of in-batch negatives: one global batch, with NT-Xent computed in groups of documents."""

from functools import partial
from unittest import mock

import torch
from torch import Tensor

from benchmarks import harness, inputs
from benchmarks.harness import DEVICE, Options, Row
from hgclr_dist import Config, train
from hgclr_dist.artifacts.records import read_records
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.model.losses import compute_contrastive_loss
from hgclr_dist.runtime.environment import override_environment
from hgclr_dist.training.trainer import get_deepspeed_environment

GROUP_SIZES = (12, 64, 256)


def compare_group_sizes(options: Options) -> list[Row]:
    """Run the `pool` suite. A large `contrast_weight` and no swapped views make an effect easier to detect."""
    config = Config.load(
        data=options.data,
        model={"encoder": options.encoder},
        method={"contrast_weight": 1, "keep_share": 0.5, "swap_weight": 0},
        train={"batch_size": max(GROUP_SIZES), "max_steps": options.steps, "eval_every": inputs.UNREACHABLE_INTERVAL},
        cluster={"workers": 1},
    )
    return [
        {"name": f"pool {group_size}", "seed": seed}
        | harness.run_in_subprocess(_train_in_groups, config.with_overrides(train={"seed": seed}), options, group_size)
        for seed in range(options.seeds)
        for group_size in GROUP_SIZES
        if options.is_selected(str(group_size))
    ]


def compute_grouped_loss(
    group_size: int,
    projections: Tensor,
    _gathered_projections: Tensor,
    _offset: int,
    temperature: float,
    *,
    fused: bool,
) -> Tensor:
    """Like `compute_contrastive_loss` on one worker, with negatives only from the same `group_size` documents."""
    groups = projections.split(2 * group_size)
    return torch.stack([compute_contrastive_loss(group, group, 0, temperature, fused=fused) for group in groups]).sum()


def _train_in_groups(config: Config, options: Options, group_size: int) -> Row:
    run = RunDirectory(inputs.get_scratch_path(options))
    with override_environment(get_deepspeed_environment(DEVICE)):
        from hgclr_dist.training import engine
    with mock.patch.object(engine, "compute_contrastive_loss", partial(compute_grouped_loss, group_size)):
        scores = train(config.with_overrides(out=run.path.url)).scores
    *_, last_step_record = (record for record in read_records(run.metrics_file) if "loss" in record)
    return {
        "micro_f1": scores["micro_f1"],
        "macro_f1": scores["macro_f1"],
        "contrastive_loss": last_step_record["contrast"],
    }
