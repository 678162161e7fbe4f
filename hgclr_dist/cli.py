"""The `hgclr` command line. Each command imports its implementation when it is called, which keeps --help fast."""

# ruff: noqa: D417 (a docstring's Args are help text, and the options that commands share have theirs in their types)

import json
import os
import sys
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import BaseModel, ValidationError

from hgclr_dist.config.schema import Config, ModelConfig, Precision, Source, Split, format_validation_error
from hgclr_dist.errors import UserError, redact_credentials

USER_ERROR_STATUS = 2
INTERRUPTED_STATUS = 130

app = App(
    name="hgclr",
    help="Train hierarchical text classifiers with HGCLR, and predict labels with them.",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
)

ConfigOptions = Annotated[Config | None, Parameter(name="*")]
Flag = Annotated[bool, Parameter(negative=())]
JsonFlag = Annotated[Flag, Parameter(name="--json", help="Print one JSON object, with scores from 0 to 1.")]
AddressOption = Annotated[
    str | None, Parameter(name="--cluster.address", help="A Ray cluster's address, or `auto` inside one.")
]
DeviceOption = Annotated[str, Parameter(help="`auto`, `cpu`, `cuda` or `cuda:N`. `auto` uses a GPU if there is one.")]
PrecisionOption = Annotated[Precision, Parameter(help="`auto` is bf16 on GPUs that support it, and otherwise fp32.")]
MinConfidenceOption = Annotated[
    float, Parameter(help="End each path at its last label that has at least this probability.")
]
SeedCountOption = Annotated[int, Parameter(name="--seeds")]


def _dump_explicit(options: BaseModel | None) -> dict[str, Any]:
    """Return the values that flags have set."""
    return options.model_dump(exclude_unset=True) if options else {}


@app.command(sort_key=0)
def prepare(
    documents: str,
    /,
    *,
    output_directory: Annotated[str, Parameter(name="--out")],
    taxonomy: str | None = None,
    append: Flag = False,
    model: ModelConfig | None = None,
    source: Source | None = None,
    address: AddressOption = None,
) -> None:
    """Tokenize documents into a dataset of WebDataset shards, and print a summary.

    Args:
        documents: A file, a glob, or a directory with train, dev and test files.
        output_directory: The dataset's directory.
        taxonomy: A file of labels and their parents. By default the one beside the documents, or else the label paths.
        append: Add to the dataset in --out. A document replaces an existing one with the same id.
    """
    config = Config.load(
        data=documents,
        out=output_directory,
        taxonomy=taxonomy,
        model=_dump_explicit(model),
        source=_dump_explicit(source),
        cluster={"address": address},
    )
    from hgclr_dist.commands.prepare import prepare

    print(prepare(config, append=append).summary())


@app.command(sort_key=1)
def train(*recipes: str, options: ConfigOptions = None) -> None:
    """Train a model, or resume the run in --out.

    Args:
        recipes: YAML files of settings, or shipped recipes such as `wos`. Later recipes override earlier ones, and
            flags override all of them.
    """
    config = Config.load(*recipes, **_dump_explicit(options))
    from hgclr_dist.commands.train import train
    from hgclr_dist.reporting.console import format_percentage

    result = train(config)
    scores = result.scores
    print(
        f"{redact_credentials(result.model)}: step {result.step:,}, {scores['split']} "
        f"Micro-F1 {format_percentage(scores['micro_f1'])}, Macro-F1 {format_percentage(scores['macro_f1'])}"
    )


@app.command(sort_key=2)
def evaluate(
    model: str,
    documents: str,
    /,
    *,
    split: Split = "test",
    as_json: JsonFlag = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    min_confidence: MinConfidenceOption = 0,
    source: Source | None = None,
) -> None:
    """Score a model on labeled documents.

    Args:
        model: A run, or its `model` directory.
        documents: A dataset, a directory with train, dev and test files, or one file.
        split: The split to score. A file without splits is scored entirely, unless the model was trained on it.
    """
    from hgclr_dist.evaluation.evaluate import evaluate
    from hgclr_dist.inference.classifier import Classifier
    from hgclr_dist.reporting.console import build_score_table, create_console

    scores = evaluate(Classifier.load(model, device, precision, min_confidence), documents, split, source)
    if as_json:
        print(json.dumps(scores))
    else:
        title = f"{scores['split']}, {scores['documents']:,} documents"
        create_console("stdout").print(build_score_table(scores, title))


@app.command(sort_key=3)
def predict(
    model: str,
    documents: str | None = None,
    /,
    *,
    texts: Annotated[list[str] | None, Parameter(name="--text", allow_leading_hyphen=True, json_list=False)] = None,
    output_file: Annotated[str | None, Parameter(name="--out")] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    min_confidence: MinConfidenceOption = 0,
    source: Source | None = None,
    address: AddressOption = None,
    worker_count: Annotated[int | None, Parameter(name="--cluster.workers")] = None,
) -> None:
    """Predict the labels of documents, and print JSON Lines with `id`, `labels` and `scores`.

    Args:
        model: A run, or its `model` directory.
        documents: Any source of documents, a .txt file with one text per line, or - for standard input.
        texts: A text to classify. Repeat it for several.
        output_file: A new .jsonl, .csv, .tsv or .parquet file to write instead of standard output.
        worker_count: The number of inference processes on Ray. By default one for each of a cluster's GPUs.
    """
    if bool(documents) == bool(texts):
        raise UserError("Pass either a file of documents (or - for standard input), or --text.")
    cluster = Config.load(cluster={"address": address, "workers": worker_count}).cluster
    from hgclr_dist.commands.predict import predict
    from hgclr_dist.ray_backend.batch_inference import PredictionRequest

    document_source = [{"text": text} for text in texts] if texts else documents
    request = PredictionRequest(model, document_source, source or Source(), device, precision, min_confidence)
    predict(request, output_file, cluster)


@app.command(sort_key=4)
def compare(
    old: str,
    new: str,
    documents: str,
    /,
    *,
    split: Split = "test",
    max_drop: float | None = None,
    as_json: JsonFlag = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    source: Source | None = None,
) -> int:
    """Compare two models on their shared labels. The exit status is 1 if the new model is worse.

    Args:
        old: The baseline model.
        new: The candidate model.
        documents: As for `evaluate`.
        split: The split to score.
        max_drop: Fail unless the confidence intervals exclude a larger drop in F1 than this, such as 0.01. By default
            the new model fails only if an interval lies entirely below zero.
    """
    from hgclr_dist.evaluation.compare import compare
    from hgclr_dist.inference.classifier import Classifier
    from hgclr_dist.reporting.console import create_console, render_comparison

    old_classifier = Classifier.load(old, device, precision)
    new_classifier = Classifier.load(new, device, precision)
    comparison = compare(old_classifier, new_classifier, documents, split, max_drop, source)
    if as_json:
        print(json.dumps(comparison))
    else:
        create_console("stdout").print(*render_comparison(comparison), sep="\n")
    return 0 if comparison["passed"] else 1


@app.command(sort_key=5)
def tune(
    *recipes: str, grid: list[str] | None = None, seed_count: SeedCountOption = 1, options: ConfigOptions = None
) -> None:
    """Search a grid of settings on Ray Tune, and write the best on dev to best.yaml in --out.

    Args:
        recipes: As for `train`.
        grid: A setting and its values, such as method.temperature=0.1,1. Repeat it for several settings. By default
            the grid covers the fraction of kept tokens and the contrast weight.
        seed_count: The number of runs for each combination.
    """
    config = Config.load(*recipes, **_dump_explicit(options))
    values_by_setting = _parse_grid(grid or [])
    from hgclr_dist.commands.sweep import run_grid_search
    from hgclr_dist.reporting.console import build_sweep_table, create_console

    create_console("stdout").print(build_sweep_table(run_grid_search(config, values_by_setting, seed_count)))


def _parse_grid(arguments: list[str]) -> dict[str, list[str]]:
    values_by_setting = {}
    for argument in arguments:
        name, equals_sign, values = argument.partition("=")
        if not equals_sign:
            raise UserError(f"--grid takes a setting and its values, such as method.temperature=0.1,1, got {name!r}.")
        values_by_setting[name] = values.split(",")
    return values_by_setting


@app.command(sort_key=6)
def ablate(
    *recipes: str, only: list[str] | None = None, seed_count: SeedCountOption = 3, options: ConfigOptions = None
) -> None:
    """Run the paper's ablations, and print the dev scores with their standard deviation over seeds.

    Args:
        recipes: As for `train`.
        only: A row to run in addition to the full method, such as `flat`. Repeat it for several.
        seed_count: The number of runs for each row.
    """
    config = Config.load(*recipes, **_dump_explicit(options))
    from hgclr_dist.commands.sweep import run_ablations
    from hgclr_dist.reporting.console import build_sweep_table, create_console

    create_console("stdout").print(build_sweep_table(run_ablations(config, seed_count, only or ())))


@app.command(sort_key=7)
def submit(*command: str, address: str, detach: Flag = False) -> int:
    """Train as a job on a Ray cluster: hgclr submit --address URL -- train ...

    Args:
        command: `train` and its arguments, after `--`.
        address: The URL of the cluster's dashboard, such as http://127.0.0.1:8265.
        detach: Print the job's id and return, without following its log.
    """
    if command[:1] != ("train",):
        raise UserError("Put the command after two dashes: hgclr submit --address URL -- train --data ... --out ...")
    _, train_arguments, _ = app.parse_args(command, print_error=False, exit_on_error=False)
    config = Config.load(*train_arguments.args, **_dump_explicit(train_arguments.kwargs.get("options")))
    config.validate_for_training()
    from hgclr_dist.ray_backend.job_submission import submit_job

    return submit_job(config, address, detach=detach)


def _format_error(error: UserError | CycloptsError) -> str:
    cause = error.__cause__ or error.__context__
    if isinstance(error, CycloptsError) and isinstance(cause, ValidationError):
        return format_validation_error(cause)
    return str(error)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, by default the one in `sys.argv`, and exit with its status."""
    # The locale's encoding may be unable to represent a label.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = app(arguments, print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except (UserError, CycloptsError) as error:
        print(f"hgclr: {redact_credentials(_format_error(error))}", file=sys.stderr)
        status = USER_ERROR_STATUS
    except KeyboardInterrupt:
        status = INTERRUPTED_STATUS
    except BrokenPipeError:  # A reader such as `head` has closed the pipe, so the flush at exit must go elsewhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status or 0)
