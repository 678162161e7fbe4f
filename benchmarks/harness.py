"""Options, subprocesses, timers and throughput figures that the benchmarks share."""

import gc
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing.context import BaseContext
from typing import Any

import torch

from hgclr_dist.runtime.cpu_tuning import enable_onednn_matmul

Row = dict[str, Any]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
HGCLR_COMMAND = (sys.executable, "-m", "hgclr_dist")
TRAINING_FLOP_FACTOR = 3  # A backward pass has twice the operations of its forward pass.

PROCESS_CONTEXT: BaseContext = multiprocessing.get_context("spawn")
"""A spawned process repeats every import, so its peak memory and its loading times are those of a user's process."""

turn_hooks: list[Callable[[], None]] = []
"""The scheduler adds a function that blocks until this process may measure."""


@dataclass(frozen=True)
class Options:
    """The flags of `python -m benchmarks`."""

    data: str | None = None
    """Documents, as for training. By default they are generated, with the lengths of abstracts."""
    encoder: str = "google-bert/bert-base-uncased"
    """A Hugging Face name or directory. A directory with a config and a tokenizer but no weights gets random ones."""
    batch_size: int = 128 if ON_GPU else 12
    """The number of documents per worker and step."""
    micro_batch_size: int | None = None
    """The maximum number of documents that a worker encodes at once."""
    steps: int = 32 if ON_GPU else 4
    """The number of timed steps."""
    warmup: int = 16 if ON_GPU else 1
    """The number of steps before the timed steps."""
    min_documents: int = 4096
    """The minimum size of the dataset that those steps read."""
    documents: int = 8192 if ON_GPU else 128
    """The number of texts in the inference suite, and in the large input of the commands suite."""
    corpus: int = 800_000
    """The number of documents in the preparing suite."""
    tokens: int = 260
    """The mean document length in the preparing suite, and the maximum length in the retraining suite."""
    taxonomy: str | None = None
    """The taxonomy file of the preparing suite. By default a generated taxonomy with RCV1's sizes."""
    seeds: int = 1
    """The number of runs for each group size in the pool suite."""
    only: tuple[str, ...] = ()
    """Measure only these variants."""
    workers: tuple[int, ...] = (1, 2)
    """The world sizes of the scaling suite. The engines suite uses the largest."""
    address: str | None = None
    """The address of a Ray cluster for the scaling suite."""
    scratch: str = ""
    """A directory or URL for datasets and runs. On a cluster, every node needs access to it."""

    @property
    def total_steps(self) -> int:
        """The number of warmup steps and timed steps."""
        return self.warmup + self.steps

    @property
    def timed_steps(self) -> range:
        """The indices of the timed steps."""
        return range(self.warmup, self.total_steps)

    def is_selected(self, variant: str) -> bool:
        """Return whether `only` includes the variant."""
        return not self.only or variant in self.only


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a new process, which has its own caches and peak memory."""
    [result] = run_in_parallel(function, [arguments])
    return result


def run_in_parallel[Result](function: Callable[..., Result], argument_lists: Sequence[Sequence[Any]]) -> list[Result]:
    """Call a function with each list of arguments, each time in a new process."""
    with ProcessPoolExecutor(len(argument_lists), PROCESS_CONTEXT, max_tasks_per_child=1) as executor:
        futures = [executor.submit(function, *arguments) for arguments in argument_lists]
        return [future.result() for future in futures]


def wait_for_turn() -> None:
    """End a variant's setup. Under `scheduler`, this returns once no other variant is running."""
    if ON_GPU:
        gc.collect()
        torch.cuda.empty_cache()
    while turn_hooks:
        turn_hooks.pop()()


def synchronize() -> None:
    """Wait for the device to finish its work."""
    if ON_GPU:
        torch.cuda.synchronize()


def read_clock() -> float:
    """Wait for the device, and return the time in seconds."""
    synchronize()
    return time.perf_counter()


def measure_seconds(action: Callable[[], object]) -> float:
    """Return the duration of one call."""
    start = read_clock()
    action()
    return read_clock() - start


def measure_median_seconds(action: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration of `repeat_count` calls, which follow one warmup call."""
    action()
    return statistics.median(measure_seconds(action) for _ in range(repeat_count))


def get_peak_host_gb() -> float:
    """Return this process's peak resident memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def get_peak_gb() -> float:
    """Return this process's peak memory on `DEVICE`."""
    return torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else get_peak_host_gb()


def measure_matmul_flops() -> float:
    """Return the FLOP/s of a large matrix multiplication: in bf16 on a GPU, and in fp32 on a CPU."""
    size = 8192 if ON_GPU else 2048
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    left, right, output = torch.randn(3, size, size, dtype=dtype, device=DEVICE)
    with enable_onednn_matmul():
        return 2 * size**3 / measure_median_seconds(lambda: torch.mm(left, right, out=output), 9)


def count_encoder_flops(hf_config: Any, lengths: Iterable[int], *, cls_only: bool) -> int:
    """Count the floating-point operations of the matrix multiplications in an encoder's forward pass.

    Args:
        hf_config: The encoder's Hugging Face config.
        lengths: The length of each sequence.
        cls_only: The last layer computes keys and values for every token, and all else only for the first.
    """
    hidden_size = hf_config.hidden_size
    intermediate_size = getattr(hf_config, "intermediate_size", None) or hf_config.hidden_dim
    mlp_matrix_count = 3 if hf_config.model_type == "modernbert" else 2
    mlp_flops = 2 * mlp_matrix_count * hidden_size * intermediate_size
    projection_flops = 2 * hidden_size**2
    total = 0
    for length in lengths:
        flops_per_key = 2 * projection_flops  # The key and value projections.
        flops_per_query = 2 * projection_flops + 4 * length * hidden_size + mlp_flops
        total += hf_config.num_hidden_layers * length * (flops_per_key + flops_per_query)
        if cls_only:
            total -= (length - 1) * flops_per_query
    return total


def compute_throughput(seconds: float, lengths: Sequence[int], flop_count: int, matmul_flops: float) -> Row:
    """Return the figures for documents with these unpadded `lengths`. `matmul_flops` is the peak in FLOP/s."""
    return {
        "documents_per_second": len(lengths) / seconds,
        "tokens_per_second": sum(lengths) / seconds,
        "matmul_utilization": flop_count / seconds / matmul_flops,
        "peak_matmul_gflops": matmul_flops / 1e9,
        "peak_gb": get_peak_gb(),
    }


def add_ratios(rows: Iterable[Row], key: str, reference: Row, ratio_key: str) -> list[Row]:
    """Return the rows with `ratio_key` set to their value of `key`, divided by that of `reference`."""
    return [row | {ratio_key: row[key] / reference[key]} for row in rows]


def round_row(row: Row) -> Row:
    """Round the floats to four significant digits."""
    return {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}


def describe_machine() -> Row:
    """Return the device's name, the processor counts and the library versions."""
    device_name = torch.cuda.get_device_name() if ON_GPU else str(torch.cpu.get_capabilities().get("cpu_name")).strip()
    versions = {package: version(package) for package in ("torch", "triton", "transformers", "deepspeed")}
    return {"device": device_name, "gpus": torch.cuda.device_count(), "cpus": os.cpu_count(), **versions}
