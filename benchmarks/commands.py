"""The duration of each command and API call with default settings, on a small input and on a large one."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa

from benchmarks import harness, inputs
from benchmarks.harness import HGCLR_COMMAND, Options, Row
from hgclr_dist import Classifier, compare, evaluate

SMALL_DOCUMENT_COUNT = 100
POLL_SECONDS = 0.2


def measure_commands(options: Options) -> list[Row]:
    """Run the `commands` suite. `hgclr train` stops after `--steps` steps, so its row shows a run's fixed costs."""
    encoder = inputs.resolve_encoder(options)
    rows = []
    for document_count in sorted({SMALL_DOCUMENT_COUNT, options.documents}):
        documents = inputs.sample_documents(options, document_count)
        directory = inputs.get_scratch_path(options)
        source = directory / "documents.jsonl"
        source.write_atomically(inputs.encode_json_lines(documents))
        dataset = (directory / "dataset").url
        run = (directory / "run").url
        argument_lists: dict[str, list[object]] = {
            "prepare": [source.url, "--out", dataset, "--model.encoder", encoder],
            "train": ["--data", dataset, "--out", run, "--train.max-steps", options.steps],
            "evaluate": [run, dataset, "--split", "train"],
            "compare": [run, run, dataset, "--split", "train"],
            "predict": [run, source.url, "--out", (directory / "predictions.csv").url],
        }
        durations = {
            f"hgclr {command}": measure_command(command, *arguments)["seconds"]
            for command, arguments in argument_lists.items()
        }
        durations |= harness.run_in_subprocess(_measure_api_calls, run, documents)
        rows += [{"name": name, "documents": document_count, "seconds": seconds} for name, seconds in durations.items()]
    return rows


def measure_command(*arguments: object) -> Row:
    """Run `hgclr`, and return its duration and its largest process's peak memory in each quarter of that time."""
    memory_samples = []
    start = time.perf_counter()
    process = psutil.Popen([*HGCLR_COMMAND, *map(str, arguments)], stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            memory_samples.append(max(member.memory_info().rss for member in processes) / 1e9)
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            process.wait(POLL_SECONDS)
    seconds = time.perf_counter() - start
    if status := process.wait():
        raise RuntimeError(f"hgclr {arguments[0]} exited with status {status}.")
    quarter_peaks = [round(float(samples.max(initial=0)), 3) for samples in np.array_split(memory_samples, 4)]
    return {"seconds": seconds, "peak_gb": max(quarter_peaks), "gb_by_quarter": quarter_peaks}


def _measure_api_calls(run_directory: str, documents: inputs.Documents) -> dict[str, float]:
    start = harness.read_clock()
    classifier = Classifier.load(run_directory)
    durations = {"Classifier.load": harness.read_clock() - start}
    texts = [document["text"] for document in documents]
    durations["predict one text"] = harness.measure_median_seconds(lambda: classifier.predict(texts[:1]), 9)
    frame = pa.Table.from_pylist(documents)
    calls: dict[str, Callable[[], object]] = {
        "predict a list": lambda: classifier.predict(texts),
        "predict a frame": lambda: classifier.predict(frame),
        "evaluate a frame": lambda: evaluate(classifier, frame, "train"),
        "compare on a frame": lambda: compare(classifier, classifier, frame, "train"),
    }
    return durations | {name: harness.measure_seconds(call) for name, call in calls.items()}
