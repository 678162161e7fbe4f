"""Runs a sweep's trials on Ray Tune, one worker each, and restarts a trial whose node is lost."""

import io
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import ray.tune

from hgclr_dist.config.schema import ClusterConfig, Config
from hgclr_dist.errors import StorageUnavailableError, UserError
from hgclr_dist.ray_backend.resources import WorkerResources
from hgclr_dist.ray_backend.restart_policy import MAX_CONSECUTIVE_FAILURES
from hgclr_dist.reporting.console import create_console, format_percentage
from hgclr_dist.storage.path import StoragePath

type TrialScores = dict[str, float]
type TrialFunction = Callable[[Config], TrialScores]


class TrialProgressCallback(ray.tune.Callback):
    """Prints one line for each finished trial."""

    def __init__(self, trial_count: int) -> None:
        self._trial_count = trial_count
        self._finished_count = 0

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any) -> None:
        """Print a trial's Macro-F1 or its error."""
        self._finished_count += 1
        outcome = result.get("user_error") or f"Macro-F1 {format_percentage(result['scores']['macro_f1'])}"
        trial_name = StoragePath(result["run_url"]).name
        create_console().print(f"{self._finished_count}/{self._trial_count} {trial_name}: {outcome}")


def _run_trial(trial_function: TrialFunction, parameters: dict[str, Config]) -> dict[str, Any]:
    config = parameters["run"]
    try:
        return {"run_url": config.out, "scores": trial_function(config)}
    except StorageUnavailableError:
        raise
    except UserError as error:  # Tune retries a trial that raises, and this error would recur.
        return {"run_url": config.out, "user_error": str(error)}


def run_trials(
    trial_function: TrialFunction, configs: Sequence[Config], cluster: ClusterConfig
) -> dict[str, TrialScores]:
    """Call `trial_function` with each config on the connected cluster, `cluster.workers` at a time.

    Returns:
        The scores of each trial, by its `config.out`.

    Raises:
        UserError: A trial raised one, or the cluster cannot run any trial.
    """
    resources = WorkerResources.from_cluster(cluster)
    if not resources.count_capacity():
        raise UserError(f"The cluster has no {resources.resource_name} for a trial.")
    create_console().print(f"{len(configs)} runs, {resources.max_workers} at a time. Each logs to its metrics.jsonl.")
    # Tune prints a banner to standard output even with verbose=0.
    with tempfile.TemporaryDirectory(prefix="hgclr-") as storage_directory, redirect_stdout(io.StringIO()):
        results = ray.tune.Tuner(
            ray.tune.with_resources(partial(_run_trial, trial_function), resources.bundle),
            param_space={"run": ray.tune.grid_search(list(configs))},
            tune_config=ray.tune.TuneConfig(
                max_concurrent_trials=resources.max_workers, trial_dirname_creator=lambda trial: trial.trial_id
            ),
            run_config=ray.tune.RunConfig(
                name="sweep",
                storage_path=storage_directory,
                verbose=0,
                callbacks=[TrialProgressCallback(len(configs))],
                failure_config=ray.tune.FailureConfig(max_failures=MAX_CONSECUTIVE_FAILURES - 1),
            ),
        ).fit()
        scores = _collect_scores(results)
    if len(scores) < len(configs):  # Tune catches Ctrl-C, and returns the results that it has.
        raise KeyboardInterrupt
    return scores


def _collect_scores(results: ray.tune.ResultGrid) -> dict[str, TrialScores]:
    scores = {}
    for result in results:
        if result.error:
            raise result.error
        if "user_error" in result.metrics:
            raise UserError(result.metrics["user_error"])
        if "scores" in result.metrics:
            scores[result.metrics["run_url"]] = result.metrics["scores"]
    return scores
