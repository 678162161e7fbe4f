"""The JSON objects of scores and of metrics.jsonl. docs/formats.md describes their fields."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

from hgclr_dist.storage.path import StoragePath


class F1Scores(TypedDict):
    """Micro-F1 and Macro-F1 over a number of labels."""

    micro_f1: float
    macro_f1: float
    labels: int


class LevelScores(F1Scores):
    """The scores of one level of the taxonomy, counted from 1."""

    level: int


class LabelScores(TypedDict):
    """One label's F1, and its numbers of true and of predicted documents."""

    label: list[str]
    f1: float
    gold: int
    predicted: int


class Confusion(TypedDict):
    """The number of documents that had one label and were given another."""

    gold: list[str]
    predicted: list[str]
    documents: int


class Scores(F1Scores):
    """A model's scores on one split."""

    split: str
    documents: int
    hierarchical_precision: float
    hierarchical_recall: float
    hierarchical_f1: float
    exact_match: float
    absent_labels: int
    labels_per_document: float
    levels: list[LevelScores]
    by_label: list[LabelScores]
    confusions: list[Confusion]
    threshold: float
    paper_protocol: F1Scores


class StepRecord(TypedDict):
    """The line of metrics.jsonl for one training step."""

    step: int
    epoch: float
    loss: float
    classification: float
    contrast: float
    kept: float
    documents: int
    tokens: int
    seconds: float
    waited: float


class EvaluationRecord(TypedDict):
    """The line of metrics.jsonl for one evaluation. The summary of the scores is under the split's name."""

    step: int
    split: str
    dev: NotRequired[dict[str, Any]]
    train: NotRequired[dict[str, Any]]
    best: bool


def build_evaluation_record(step: int, scores: Scores, *, is_best: bool) -> EvaluationRecord:
    """Summarize `scores` for the log, without the lists that have an entry for each label."""
    summary = {name: value for name, value in scores.items() if name not in ("split", "by_label", "confusions")}
    if scores["split"] == "dev":
        return {"step": step, "split": "dev", "dev": summary, "best": is_best}
    return {"step": step, "split": "train", "train": summary, "best": is_best}


def read_records(file: StoragePath) -> Iterator[Any]:
    """Yield each `StepRecord` and `EvaluationRecord` in a metrics file, or nothing if it is missing."""
    for line in file.read_bytes().splitlines() if file.is_file() else ():
        with suppress(ValueError):  # A killed run can leave a partial line.
            yield json.loads(line)


def read_step_records(file: StoragePath) -> list[StepRecord]:
    """Return the step records in a metrics file."""
    return [record for record in read_records(file) if "loss" in record]
