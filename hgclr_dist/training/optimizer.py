"""Builds the optimizer and its parameter groups."""

import torch

from hgclr_dist.config.schema import TrainConfig
from hgclr_dist.model.hgclr import HgclrModel

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
"""The keys of the optimizer's state that checkpoints store."""


def get_default_learning_rate(batch_size: int, hidden_size: int) -> float:
    """Return the encoder's peak learning rate, which is 1e-4 for a batch of 32 and a hidden size of 384."""
    return min(1e-4 * (batch_size / 32) ** 0.5, 5e-4) * min(384 / hidden_size, 2)


def build_optimizer(model: HgclrModel, config: TrainConfig) -> torch.optim.Optimizer:
    """Return Adam with three groups: the encoder, its high-learning-rate parameters, and all other modules."""
    encoder_lr = config.learning_rate or get_default_learning_rate(config.batch_size, model.encoder.hidden_size)
    high_lr_parameters = set(model.encoder.get_high_lr_parameters())
    encoder_parameters = set(model.encoder.parameters()) - high_lr_parameters
    head_parameters = set(model.parameters()) - encoder_parameters - high_lr_parameters
    groups = [
        # All workers must list the parameters in the same order, since ZeRO partitions each group by position.
        {"params": [parameter for parameter in model.parameters() if parameter in members], "lr": learning_rate}
        for members, learning_rate in (
            (encoder_parameters, encoder_lr),
            (high_lr_parameters, config.boost * encoder_lr),
            (head_parameters, config.head_learning_rate),
        )
    ]
    return torch.optim.AdamW(groups, weight_decay=0.0, fused=True, capturable=model.classifier.weight.is_cuda)
