import pytest

from hgclr_dist.ray_backend.restart_policy import Action, ClusterStatus, RestartPolicy


def start_policy(capacity, min_workers=1, max_workers=4):
    """Return a policy whose first attempt started at time 1000 on an idle cluster."""
    policy = RestartPolicy(min_workers, max_workers, wait_seconds=30, checkpoint_step=5)
    policy.start_attempt(ClusterStatus(1000, capacity, available_count=capacity))
    return policy


def poll(policy, elapsed_seconds, capacity, available_count=0, *, has_workers_started=True):
    status = ClusterStatus(1000 + elapsed_seconds, capacity, available_count)
    return policy.select_action(status, has_workers_started=has_workers_started)


@pytest.mark.parametrize(("available_count", "expected"), [(0, 2), (3, 3), (9, 4)])
def test_world_size_is_available_count_clamped_to_range(available_count, expected):
    policy = RestartPolicy(min_workers=2, max_workers=4, wait_seconds=30, checkpoint_step=0)
    policy.start_attempt(ClusterStatus(0, capacity=9, available_count=available_count))
    assert policy.world_size == expected


def test_scale_up_needs_ten_uninterrupted_seconds_of_spare_capacity():
    policy = start_policy(capacity=2)
    assert poll(policy, 9, capacity=3, available_count=1) is Action.CONTINUE
    assert poll(policy, 10, capacity=2) is Action.CONTINUE
    assert poll(policy, 20, capacity=3, available_count=1) is Action.CONTINUE
    assert poll(policy, 21, capacity=3, available_count=1) is Action.SCALE_UP


def test_scale_up_is_final_until_next_attempt():
    policy = start_policy(capacity=2)
    assert poll(policy, 11, capacity=3, available_count=1) is Action.SCALE_UP
    assert poll(policy, 12, capacity=2) is Action.SCALE_UP
    policy.start_attempt(ClusterStatus(1100, capacity=2, available_count=2))
    assert poll(policy, 101, capacity=3, available_count=1) is Action.CONTINUE


@pytest.mark.parametrize(
    ("initial_capacity", "capacity", "available_count"),
    [(4, 8, 4), (2, 4, 0), (2, 2, 2)],
    ids=["at max_workers", "used by another job", "reservation not yet counted"],
)
def test_scale_up_without_usable_capacity_never_happens(initial_capacity, capacity, available_count):
    assert poll(start_policy(initial_capacity), 500, capacity, available_count) is Action.CONTINUE


def test_scale_up_delay_excludes_time_before_workers_start():
    policy = start_policy(capacity=2)
    assert poll(policy, 50, capacity=3, available_count=3, has_workers_started=False) is Action.CONTINUE
    assert poll(policy, 51, capacity=3, available_count=1) is Action.CONTINUE


@pytest.mark.parametrize(("capacity", "expected"), [(3, Action.CONTINUE), (2, Action.SCALE_DOWN), (1, Action.CONTINUE)])
def test_scale_down_needs_capacity_for_min_workers(capacity, expected):
    policy = start_policy(capacity=3, min_workers=2)
    assert poll(policy, 1, capacity, has_workers_started=False) is expected


@pytest.mark.parametrize(("capacity", "timeout_seconds"), [(1, 30), (2, 150)])
def test_unscheduled_workers_time_out_later_if_cluster_has_capacity(capacity, timeout_seconds):
    policy = start_policy(capacity, min_workers=2)
    assert poll(policy, timeout_seconds, capacity, has_workers_started=False) is Action.CONTINUE
    assert poll(policy, timeout_seconds + 1, capacity, has_workers_started=False) is Action.TIME_OUT
    assert poll(policy, timeout_seconds + 1, capacity) is Action.CONTINUE


def finish_attempts(policy, checkpoint_steps, *, has_failed=True, has_lost_node=False):
    """Return whether the policy allows a restart after each attempt."""
    decisions = []
    for checkpoint_step in checkpoint_steps:
        policy.finish_attempt(checkpoint_step, has_failed=has_failed, has_lost_node=has_lost_node)
        decisions.append(policy.should_restart())
    return decisions


def test_third_failure_without_new_checkpoint_ends_run():
    assert finish_attempts(start_policy(capacity=2), [5, 5, 5]) == [True, True, False]


def test_new_checkpoint_resets_failure_count():
    assert finish_attempts(start_policy(capacity=2), [5, 5, 6, 6, 6]) == [True, True, True, True, False]


@pytest.mark.parametrize("cause", [{"has_lost_node": True}, {"has_failed": False}])
def test_lost_node_or_rescaling_is_not_counted_as_failure(cause):
    policy = start_policy(capacity=2)
    assert finish_attempts(policy, [5, 5]) == [True, True]
    assert all(finish_attempts(policy, [5] * 5, **cause))
    assert finish_attempts(policy, [5]) == [False]
