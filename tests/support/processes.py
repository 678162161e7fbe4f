"""Runs `hgclr train` in the background, and inspects its processes and its run directory."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml


def wait_until(condition, timeout_seconds=180):
    """Poll `condition`, and return its first true result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.05)
    return result


def count_logged_steps(run_directory):
    with suppress(FileNotFoundError):
        return Path(run_directory, "metrics.jsonl").read_text().count('"loss"')
    return 0


def read_weight_files(run_directory):
    """Return the bytes of the newest checkpoint's weights, and of the exported model's."""
    newest_checkpoint = max(Path(run_directory, "checkpoints").iterdir())
    checkpoint_weights = (newest_checkpoint / "weights.safetensors").read_bytes()
    return checkpoint_weights, Path(run_directory, "model/model.safetensors").read_bytes()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def filter_running(processes):
    return [process for process in processes if is_running(process)]


class TrainingProcess:
    """`hgclr train` with a config. Leaving the context kills every descendant that has been listed."""

    def __init__(self, config):
        recipe_path = Path(f"{config.out}.yaml")
        recipe_path.write_text(yaml.safe_dump(config.get_explicit_settings()))
        self._log_path = Path(f"{config.out}.log")
        with self._log_path.open("w") as log_file:
            command = [sys.executable, "-m", "hgclr_dist", "train", recipe_path]
            self.driver = psutil.Popen(command, stdout=log_file, stderr=subprocess.STDOUT, start_new_session=True)
        self.known_processes = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.list_descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def read_log(self):
        return self._log_path.read_text()

    def list_descendants(self):
        """Return the driver and its descendants that are running, including orphans that an earlier call found."""
        with suppress(psutil.NoSuchProcess):
            self.known_processes.update([self.driver, *self.driver.children(recursive=True)])
        return filter_running(self.known_processes)

    def find_descendants(self, command_substring):
        matches = []
        for process in self.list_descendants():
            with suppress(psutil.NoSuchProcess):
                if command_substring in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def wait_until(self, condition):
        """Wait for `condition`, and fail if the driver exits first."""
        wait_until(lambda: condition() or self.driver.poll() is not None)
        assert self.driver.poll() is None, self.read_log()
