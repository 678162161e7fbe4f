"""The latency of `hgclr --help`, and the time from `hgclr train` to its first step."""

import subprocess
import sys
import time
from functools import partial

from benchmarks import harness, inputs
from benchmarks.harness import HGCLR_COMMAND, Options, Row

FIRST_STEP_BEGINS = "first step begins"
FIRST_STEP_ENDS = "first step ends"


def measure_startup(options: Options) -> list[Row]:
    """Run the `startup` suite."""
    durations = {}
    for arguments in (["--help"], ["train", "--help"]):
        run_command = partial(subprocess.run, [*HGCLR_COMMAND, *arguments], capture_output=True, check=True)
        durations[" ".join(["hgclr", *arguments])] = harness.measure_median_seconds(run_command, 5)
    dataset = inputs.prepare_dataset(options, inputs.sample_training_documents(options))
    recipe = inputs.write_recipe(options, inputs.build_config(options, dataset))
    durations |= time_first_step([*HGCLR_COMMAND, "train", recipe])
    return [{"name": name, "seconds": seconds} for name, seconds in durations.items()]


def time_first_step(command: list[str], environment: dict[str, str] | None = None) -> dict[str, float]:
    """Return the seconds from the start of `hgclr train` to the beginning and to the end of its first step."""
    durations = {}
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        for line in process.stderr or ():
            seconds = time.perf_counter() - start
            print(f"{seconds:5.1f} s  {line}", end="", file=sys.stderr)
            if line.startswith("Training on"):
                durations[FIRST_STEP_BEGINS] = seconds
            if line.startswith("step 1/"):
                durations[FIRST_STEP_ENDS] = seconds
                process.kill()
                return durations
    raise RuntimeError(f"hgclr train exited with status {process.returncode} before its first step.")
