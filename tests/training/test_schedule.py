import pytest

from hgclr_dist.artifacts.checkpoint import TrainerState
from hgclr_dist.config.schema import TrainConfig
from hgclr_dist.training.schedule import Schedule, StepLimit


def build_schedule(document_count=3200, *, is_warm_start=False, **settings):
    """By default an epoch has 100 steps."""
    return Schedule.from_config(TrainConfig(**settings), document_count, is_warm_start=is_warm_start)


@pytest.mark.parametrize("is_warm_start", [False, True])
@pytest.mark.parametrize(
    ("settings", "total_steps", "limit"),
    [
        ({"max_steps": 600}, 600, StepLimit.MAX_STEPS),
        ({"max_steps": 250}, 250, StepLimit.MAX_STEPS),
        ({"max_epochs": 2}, 200, StepLimit.MAX_EPOCHS),
        ({"max_steps": 600, "max_epochs": 4}, 400, StepLimit.MAX_EPOCHS),
        ({"max_steps": 50, "max_epochs": 4}, 50, StepLimit.MAX_STEPS),
    ],
)
def test_schedule_with_explicit_limits_uses_lowest(settings, total_steps, limit, is_warm_start):
    schedule = build_schedule(is_warm_start=is_warm_start, **settings)
    assert (schedule.total_steps, schedule.limit) == (total_steps, limit)


@pytest.mark.parametrize(
    ("document_count", "is_warm_start", "total_steps", "limit"),
    [
        (3201, False, 303, StepLimit.DEFAULT),
        (96_000, True, 1000, StepLimit.WARM_START_DEFAULT),
        (3200, True, 100, StepLimit.WARM_START_DEFAULT),
        (320, True, 30, StepLimit.DEFAULT),
    ],
)
def test_schedule_without_limits_uses_default(document_count, is_warm_start, total_steps, limit):
    schedule = build_schedule(document_count, is_warm_start=is_warm_start)
    assert (schedule.total_steps, schedule.limit) == (total_steps, limit)


@pytest.mark.parametrize(
    ("decay", "expected"), [(True, [0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25]), (False, [0.25, 0.5, 0.75, 1, 1, 1, 1])]
)
def test_lr_multiplier_after_warmup_follows_decay_setting(decay, expected):
    schedule = build_schedule(warmup_steps=3, max_steps=7, decay=decay)
    assert [schedule.get_lr_multiplier(step_index) for step_index in range(7)] == expected


@pytest.mark.parametrize(
    ("batch_size", "document_count", "warmup_steps"), [(32, 3200, 30), (4096, 4096, 16), (4096, 4_096_000, 300)]
)
def test_default_warmup_in_short_large_batch_run_has_minimum(batch_size, document_count, warmup_steps):
    assert build_schedule(document_count, batch_size=batch_size).get_lr_multiplier(0) == 1 / (warmup_steps + 1)


def test_checkpoints_with_interval_also_follow_each_evaluation():
    schedule = build_schedule(max_steps=250, checkpoint_every=120)
    assert list(filter(schedule.should_evaluate, range(1, 251))) == [100, 200, 250]
    assert list(filter(schedule.should_checkpoint, range(1, 251))) == [100, 120, 200, 240, 250]


@pytest.mark.parametrize(
    ("step", "evaluations_since_best", "expected"), [(299, 1, False), (300, 0, True), (10, 2, True)]
)
def test_schedule_at_last_step_or_patience_is_finished(step, evaluations_since_best, expected):
    state = TrainerState(step=step, evaluations_since_best=evaluations_since_best)
    assert build_schedule(patience=2).is_finished(state) == expected
