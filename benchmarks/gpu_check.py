"""Tests and times the GPU path: python -m benchmarks.gpu_check [--data SOURCE --tokenizer DIRECTORY]."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cyclopts

from benchmarks import command_checks, harness, inference, inputs, kernel_speed, training
from benchmarks.baselines import measure_baseline
from benchmarks.harness import ON_GPU, Options, Row
from benchmarks.inference import PREDICT
from benchmarks.inputs import PAPER_RECIPES
from benchmarks.scheduler import Variant, run_variants
from benchmarks.training import FLAT_TRAINER, TUNED_BASELINE, measure_flat_trainer
from hgclr_dist import Config

SETUP_TIMEOUT_SECONDS = 300
TURN_TIMEOUT_SECONDS = 90
COLD_START = "first step, cold caches"
PAPER = "BERT-base, paper's view"
DEFAULTS = "default settings"

RATIOS = {
    "training, times tuned stock": (PAPER, TUNED_BASELINE),
    "default settings, times Trainer": (DEFAULTS, FLAT_TRAINER),
    "inference, times the pipeline": (PREDICT, "pipeline"),
    "step with 5,000 labels, times 141": (PAPER, "5,000 labels"),
    "step with 20,000 labels, times 141": (PAPER, "20,000 labels"),
}
"""The rows whose documents per second are each ratio's numerator and denominator."""


@dataclass(frozen=True)
class Scale:
    """The sizes of all variants. The defaults are those of the full check."""

    base_sizes: dict[str, int] = field(default_factory=dict)
    """Changes to BERT-base's config."""
    small_sizes: dict[str, int] = field(
        default_factory=lambda: {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    )
    large_batch: dict[str, Any] = field(default_factory=lambda: {"batch_size": 128, "warmup": 6, "steps": 32})
    paper_batch: dict[str, Any] = field(default_factory=lambda: {"batch_size": 12, "warmup": 50, "steps": 250})
    default_batch: dict[str, Any] = field(default_factory=lambda: {"batch_size": 32, "warmup": 100, "steps": 500})
    label_counts: tuple[int, int] = (5000, 20_000)
    min_documents: int = Options.min_documents
    inference_documents: int = 8192
    kernel_sizes: kernel_speed.Sizes = field(default_factory=kernel_speed.Sizes)
    kernel_groups: dict[str, kernel_speed.CaseGroup] = field(default_factory=lambda: kernel_speed.CASE_GROUPS)
    tests: tuple[str, ...] = ("tests/kernels", "tests/gpu")


def _build_small_scale() -> Scale:
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    batch = {"batch_size": 2, "warmup": 1, "steps": 2}
    cases = {name: case for group in kernel_speed.CASE_GROUPS.values() for name, case in group.items()}
    kernel_groups = {"kernels": {name: case for name, case in cases.items() if "5,000" not in name}}
    kernel_sizes = kernel_speed.Sizes(document_count=1, mean_length=8, head_count=1, hidden_size=16)
    return Scale(
        base_sizes=sizes,
        small_sizes=sizes,
        large_batch=batch,
        paper_batch=batch,
        default_batch=batch | {"steps": 19},
        label_counts=(150, 200),
        min_documents=160,
        inference_documents=8,
        kernel_sizes=kernel_sizes,
        kernel_groups=kernel_groups,
        tests=(),
    )


def _prepare_and_measure(
    measure: Callable[[Config, Options], Row],
    options: Options,
    recipes: tuple[str, ...],
    label_count: int | None = None,
    **settings: Any,
) -> list[Row]:
    dataset = inputs.prepare_dataset(options, inputs.sample_training_documents(options, label_count=label_count))
    return [measure(inputs.build_config(options, dataset, recipes).with_overrides(**settings), options)]


def _measure_cold_start(options: Options) -> list[Row]:
    source = options.data or inputs.write_source(options, inputs.sample_training_documents(options))
    config = Config.load(data=source, model={"encoder": options.encoder}, cluster={"workers": 1})
    return [command_checks.measure_cold_start(config, options)]


def _measure_inference(options: Options, batch_sizes: tuple[int | None, ...]) -> list[Row]:
    return [inference.measure_prediction(inference.train_model(options), options, batch_sizes)]


def _run_tests(path: str) -> list[Row]:
    return [command_checks.run_tests([path])]


def build_variants(base: Options, small: Options, scale: Scale, output_directory: Path) -> dict[str, Variant]:
    """Return all variants. The encoders of `base` and `small` have the sizes of BERT-base and of the default one."""
    large = replace(base, **scale.large_batch)
    default = replace(small, **scale.default_batch)
    short = replace(default, warmup=default.warmup // 2 + 1, steps=default.steps // 5)
    prediction = replace(base, documents=scale.inference_documents)

    def build_training(options: Options, recipes: tuple[str, ...], profile: str = "", **settings: Any) -> Variant:
        profile_path = output_directory / f"profile-{profile}.txt" if profile else None
        measure = partial(training.measure_training, profile_path=profile_path)
        return partial(_prepare_and_measure, measure, options, recipes, **settings)

    return {
        COLD_START: partial(_measure_cold_start, default),
        DEFAULTS: build_training(default, (), "default"),
        PAPER: build_training(large, PAPER_RECIPES, "paper"),
        "BERT-base, paper's view, batch 12": build_training(replace(base, **scale.paper_batch), PAPER_RECIPES),
        "BERT-base, default recipe": build_training(large, ()),
        "5,000 labels": build_training(large, PAPER_RECIPES, label_count=scale.label_counts[0]),
        "20,000 labels": build_training(large, PAPER_RECIPES, "labels", label_count=scale.label_counts[1]),
        "default settings, ZeRO 2": build_training(short, (), cluster={"zero_stage": 2}),
        "default settings, ZeRO 3": build_training(short, (), cluster={"zero_stage": 3}),
        PREDICT: partial(_measure_inference, prediction, (None,)),
        **{
            name: partial(kernel_speed.measure_cases, cases, scale.kernel_sizes)
            for name, cases in scale.kernel_groups.items()
        },
        "pipeline": partial(_measure_inference, prediction, inference.PIPELINE_BATCH_SIZES),
        FLAT_TRAINER: partial(_prepare_and_measure, measure_flat_trainer, short, ()),
        TUNED_BASELINE: partial(_prepare_and_measure, partial(measure_baseline, tuned=True), large, PAPER_RECIPES),
        "kill and resume": partial(_prepare_and_measure, command_checks.check_resume, default, ()),
        "one worker through Ray": partial(_prepare_and_measure, command_checks.check_ray, short, ()),
        **{path: partial(_run_tests, path) for path in scale.tests},
    }


def _compute_ratios(rows: list[Row]) -> dict[str, float]:
    speeds = {row["name"]: row["documents_per_second"] for row in rows if "documents_per_second" in row}
    return {
        name: round(speeds[numerator] / speeds[denominator], 3)
        for name, (numerator, denominator) in RATIOS.items()
        if numerator in speeds and denominator in speeds
    }


def main(
    *,
    data: str | None = None,
    tokenizer: str | None = None,
    output_directory: Annotated[Path, cyclopts.Parameter(name="--out")] = Path("runs/gpu-check"),
    only: tuple[str, ...] = (),
    small: bool = False,
) -> int:
    """Test the GPU path, and measure it against its baselines. The encoders have random weights.

    Args:
        data: Documents, as for training. By default they are generated, with the lengths of abstracts.
        tokenizer: A Hugging Face directory or name with BERT's tokenizer. `--data` needs one.
        output_directory: A directory for results.json and the kernel profiles.
        only: Run only these variants.
        small: Use tiny sizes, which also run on a CPU under TRITON_INTERPRET=1.
    """
    if not (ON_GPU or small):
        sys.exit("gpu-check needs a GPU that torch can use.")
    if data and not tokenizer:
        sys.exit("--data needs --tokenizer, such as a directory with the files of bert-base-uncased.")
    scale = _build_small_scale() if small else Scale()
    output_directory.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="hgclr-") as scratch:
        options = Options(data, min_documents=scale.min_documents, scratch=scratch)
        base_options, small_options = (
            replace(options, encoder=inputs.write_random_encoder(Path(scratch, name), sizes, tokenizer))
            for name, sizes in (("base", scale.base_sizes), ("small", scale.small_sizes))
        )
        variants = build_variants(base_options, small_options, scale, output_directory)
        if unknown_names := set(only) - set(variants):
            sys.exit(f"There is no variant {unknown_names.pop()!r}. The variants are: {'; '.join(variants)}.")
        variants = {name: variant for name, variant in variants.items() if not only or name in only}
        cold_start = {COLD_START: variants.pop(COLD_START)} if COLD_START in variants else {}
        description = {"machine": harness.describe_machine(), "data": Path(data or "generated").name}
        for group in (cold_start, variants):  # Nothing else may run during the cold start.
            for row in run_variants(group, SETUP_TIMEOUT_SECONDS, TURN_TIMEOUT_SECONDS):
                rows.append(harness.round_row(row))
                print(json.dumps(rows[-1]), flush=True)
                results = description | {"rows": rows, "ratios": _compute_ratios(rows)}
                (output_directory / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(_compute_ratios(rows)))
    return 1 if any("error" in row for row in rows) else 0


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
