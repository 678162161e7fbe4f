"""The command line of the benchmark suites: python -m benchmarks SUITE... [--data SOURCE] [--out FILE]."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import cyclopts

from benchmarks import (
    commands,
    engines,
    harness,
    inference,
    kernel_speed,
    launches,
    loader,
    pool,
    preparing,
    retraining,
    scaling,
    startup,
    training,
)
from benchmarks.harness import Options, Row
from hgclr_dist import UserError

Suite = Literal[
    "training",
    "labels",
    "inference",
    "kernels",
    "launches",
    "loader",
    "scaling",
    "engines",
    "startup",
    "preparing",
    "pool",
    "retraining",
    "commands",
]
SUITES: dict[Suite, Callable[[Options], list[Row]]] = {
    "training": training.compare_training,
    "labels": training.compare_label_counts,
    "inference": inference.compare_inference,
    "kernels": kernel_speed.measure_kernels,
    "launches": launches.count_launches,
    "loader": loader.measure_loader,
    "scaling": scaling.compare_world_sizes,
    "engines": engines.compare_engines,
    "startup": startup.measure_startup,
    "preparing": preparing.measure_large_corpus,
    "pool": pool.compare_group_sizes,
    "retraining": retraining.compare_retraining,
    "commands": commands.measure_commands,
}


def _describe_options(options: Options) -> dict[str, Any]:
    """Return the options without this machine's directories and addresses."""
    values = {name: value for name, value in asdict(options).items() if name not in ("scratch", "address")}
    return values | {
        "data": Path(options.data or "generated").name,
        "encoder": Path(options.encoder).name,
        "taxonomy": Path(options.taxonomy or "").name,
    }


def _format_result_key(suite: Suite, options: Options) -> str:
    values = _describe_options(options)
    size = f"{options.corpus} of {options.tokens} tokens" if suite == "preparing" else f"batch {options.batch_size}"
    return f"{suite}: {values['data']}, {values['encoder']}, {size}"


def main(
    *suites: Suite,
    output_path: Annotated[Path | None, cyclopts.Parameter(name="--out")] = None,
    options: Annotated[Options | None, cyclopts.Parameter(name="*")] = None,
) -> None:
    """Run benchmarks on this machine, and print each suite's result as a line of JSON.

    Args:
        suites: The suites to run.
        output_path: A JSON file to add the results to. Each replaces one with the same suite, data, encoder and size.
        options: The inputs and sizes.
    """
    options = options or Options()
    for suite in suites:
        with tempfile.TemporaryDirectory(prefix="hgclr-") as directory:
            rows = SUITES[suite](replace(options, scratch=options.scratch or directory))
        key = _format_result_key(suite, options)
        result = {
            "options": _describe_options(options),
            "machine": harness.describe_machine(),
            "rows": [harness.round_row(row) for row in rows],
        }
        print(json.dumps({key: result}), flush=True)
        if output_path:
            stored_results = json.loads(output_path.read_text()) if output_path.exists() else {}
            output_path.write_text(json.dumps(stored_results | {key: result}, indent=1) + "\n")


if __name__ == "__main__":
    try:
        cyclopts.run(main)
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
