import pytest

from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.resolved_run import ResolvedRun


@pytest.mark.parametrize(
    ("swap_weight", "dataset_fields", "expected"),
    [
        (None, {"length_quantiles": [64, 70]}, 1),
        (None, {"length_quantiles": [63, 500]}, 0),
        (None, {"length_quantiles": [64, 70], "path_ends": None}, 0),
        (None, {"length_quantiles": None}, 0),
        (0, {"length_quantiles": [64, 70]}, 0),
        (0.5, {"length_quantiles": [8, 10]}, 0.5),
    ],
)
def test_swap_weight_when_unset_depends_on_dataset(config, dataset, swap_weight, dataset_fields, expected):
    config = config.with_overrides(method={"swap_weight": swap_weight})
    directory = RunDirectory(StoragePath(config.out))
    run = ResolvedRun.from_config(config, directory, dataset.model_copy(update=dataset_fields))
    assert run.method.swap_weight == expected
    assert run.resume_signature["method.swap_weight"] == swap_weight
