"""Scores a model on a dataset or on labeled documents."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from hgclr_dist.artifacts.records import Scores
from hgclr_dist.config.schema import Source, Split
from hgclr_dist.data.batch import encode_multi_hot
from hgclr_dist.evaluation.evaluation_set import EvaluationSet
from hgclr_dist.evaluation.metrics import ThresholdSweep
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.inference.decoding import LabelMask, Logits
from hgclr_dist.iterators import prefetch_in_thread
from hgclr_dist.sources.reader import DOCUMENTS_PER_BLOCK, DocumentSource


def evaluate(
    classifier: Classifier, documents: DocumentSource, split: Split = "test", source: Source | None = None
) -> Scores:
    """Score a model at its stored threshold.

    Args:
        classifier: The model.
        documents: A prepared dataset, or labeled documents: a path, a data frame or a list of dictionaries.
        split: The split to score. A source without splits is scored entirely, unless the model was trained on it.
        source: How to read the documents. By default as the training documents were read.

    Returns:
        The object that `hgclr evaluate --json` prints.

    Raises:
        UserError: An argument or a document is invalid, or the split is empty.
    """
    metadata = classifier.metadata
    evaluation_set = EvaluationSet.open([metadata], documents, split, source)
    sweep = compute_threshold_sweep(classifier, evaluation_set.read_tables(classifier), [metadata.threshold])
    return sweep.compute_scores(metadata.taxonomy, evaluation_set.split)


def compute_threshold_sweep(
    classifier: Classifier, tables: Iterable[pa.Table], thresholds: Sequence[float]
) -> ThresholdSweep:
    """Count a model's results at each threshold, for tables with the columns `tokens` and `labels`."""
    if classifier.decoder.is_single_path:
        thresholds = [0.0]  # Single-path decoding ignores the threshold.
    sweep = ThresholdSweep(len(classifier.metadata.taxonomy), thresholds)
    for logits, targets in iter_logits_and_targets(classifier, tables):
        sweep.add(logits, targets, classifier.decoder)
    return sweep


def iter_logits_and_targets(classifier: Classifier, tables: Iterable[pa.Table]) -> Iterator[tuple[Logits, LabelMask]]:
    """Yield the logits of the column `tokens` and the mask of the column `labels`, one block of rows at a time."""
    label_count = len(classifier.metadata.taxonomy)
    for table in prefetch_in_thread(tables):
        for start in range(0, len(table), DOCUMENTS_PER_BLOCK):
            block = table.slice(start, DOCUMENTS_PER_BLOCK)
            yield classifier.compute_logits(block["tokens"]), encode_multi_hot(block["labels"], label_count)
