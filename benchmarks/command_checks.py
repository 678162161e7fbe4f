"""Checks of `hgclr train` as a command: a cold start, a kill and resume, and a run through Ray."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import HGCLR_COMMAND, Options, Row
from benchmarks.startup import FIRST_STEP_ENDS, time_first_step
from hgclr_dist import Config
from hgclr_dist.artifacts.checkpoint import Checkpoint, list_checkpoints
from hgclr_dist.artifacts.records import read_records
from hgclr_dist.artifacts.run_directory import RunDirectory

POLL_SECONDS = 0.01
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def _build_command(config: Config, options: Options) -> tuple[list[str], RunDirectory]:
    run = RunDirectory(inputs.get_scratch_path(options))
    recipe = inputs.write_recipe(options, config.with_overrides(out=run.path.url))
    return [*HGCLR_COMMAND, "train", recipe], run


def _read_checksums(run: RunDirectory) -> dict[str, str]:
    return Checkpoint.open(list_checkpoints(run.checkpoint_root)[0]).checksums


def measure_cold_start(config: Config, options: Options) -> Row:
    """Time a run up to its first step, including imports, preparation, kernel compilation and the linear probe."""
    command, _ = _build_command(config, options)
    environment = os.environ | {name: inputs.get_scratch_path(options).url for name in CACHE_VARIABLES}
    return {"seconds": time_first_step(command, environment)[FIRST_STEP_ENDS]}


def check_resume(config: Config, options: Options) -> Row:
    """Kill a run after its first checkpoint, resume it, and compare its final state with an uninterrupted run's."""
    last_step = options.total_steps
    config = config.with_overrides(train={"checkpoint_every": max(last_step // 4, 1)})
    reference_command, reference_run = _build_command(config, options)
    command, run = _build_command(config, options)
    with subprocess.Popen(reference_command, stdout=sys.stderr) as reference:
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            while process.poll() is None and not list_checkpoints(run.checkpoint_root):
                time.sleep(POLL_SECONDS)
            process.kill()
        resumed_step = run.read_state().step
        subprocess.run(command, stdout=sys.stderr, check=True)
    if reference.returncode:
        raise RuntimeError(f"The reference run exited with status {reference.returncode}.")
    if not 0 < resumed_step < last_step:
        raise RuntimeError(f"The killed run's checkpoint must be in steps 1 to {last_step - 1}, got {resumed_step}.")
    if _read_checksums(run) != _read_checksums(reference_run):
        raise RuntimeError(f"The run that resumed from step {resumed_step} differs from the reference run.")
    return {"resumed_step": resumed_step, "last_step": last_step, "identical": True}


def check_ray(config: Config, options: Options) -> Row:
    """Train on a local Ray cluster, and return the number of logged steps."""
    command, run = _build_command(config.with_overrides(cluster={"address": "local"}), options)
    subprocess.run(command, stdout=sys.stderr, check=True)
    return {"steps": sum("loss" in record for record in read_records(run.metrics_file))}


def run_tests(paths: list[str]) -> Row:
    """Run pytest, and return its summary line. A failure raises `RuntimeError`."""
    repository_root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", *paths]
    result = subprocess.run(command, cwd=repository_root, capture_output=True, text=True)
    summary = (result.stdout.strip() or result.stderr.strip()).splitlines()[-1]
    if result.returncode:
        print(result.stdout, file=sys.stderr)
        raise RuntimeError(summary)
    return {"summary": summary}
