"""The documents that models are scored on, converted to each model's tokens and label indices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from hgclr_dist.artifacts.dataset import Dataset, is_dataset
from hgclr_dist.artifacts.model_metadata import ModelMetadata
from hgclr_dist.artifacts.shards import INT32_LIST
from hgclr_dist.config.schema import SPLITS, Source
from hgclr_dist.data.corpus import Corpus, build_corpus
from hgclr_dist.data.tokenization import tokenize_table
from hgclr_dist.errors import UserError
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.sources.reader import DocumentReader, DocumentSource
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.alignment import align_labels, merge_labels, remap_labels
from hgclr_dist.taxonomy.lookup import UnknownLabelError

ALL_SPLITS = "all"
LABEL_SET_CACHE_SIZE = 2**16


@dataclass(frozen=True)
class EvaluationSet:
    """One split of a prepared dataset or of labeled documents."""

    name: str
    documents: Dataset | Corpus
    split: str
    models: Sequence[ModelMetadata]

    @classmethod
    def open(
        cls, models: Sequence[ModelMetadata], documents: DocumentSource, split: str, source: Source | None
    ) -> Self:
        """Open a dataset, or scan a source of documents.

        Args:
            models: The one or two models to score. The first provides the defaults for `source`.
            documents: A prepared dataset, or any source of labeled documents.
            split: The split to score. A source without splits is scored entirely, unless a model was trained on it.
            source: How to read the documents.

        Raises:
            UserError: `split` or a document is invalid, or the dataset has other tokens than a model reads.
        """
        if split not in SPLITS:
            raise UserError(f"split must be train, dev or test, got {split!r}.")
        if isinstance(documents, str | Path) and is_dataset(path := StoragePath(str(documents))):
            dataset = Dataset.open(path)
            for model in models:
                dataset.validate_tokenizer(model.tokenizer_fingerprint, model.max_tokens, "the model")
            return cls(str(path), dataset, split, models)
        reader = DocumentReader(documents, source, models[0].source)
        corpus = build_corpus(reader, merge_labels(models[0].taxonomy, models[-1].taxonomy))
        is_training_source = any(corpus.scan.fingerprint in model.source_fingerprint.split() for model in models)
        if corpus.scan.provided_splits == {"train"} and not is_training_source:
            split = ALL_SPLITS
        return cls(reader.name, corpus, split, models)

    def read_tables(self, classifier: Classifier) -> Iterator[pa.Table]:
        """Yield the columns `tokens` and `labels` for one of the models.

        A label that only the other model has is replaced by its parents.

        Raises:
            UserError: The split is empty, or a document has a label that no model has.
        """
        source_taxonomy = self.documents.taxonomy
        model_taxonomy = classifier.metadata.taxonomy
        alignment = align_labels(source_taxonomy, model_taxonomy)
        unknown_labels = self._find_unknown_labels()

        @lru_cache(LABEL_SET_CACHE_SIZE)
        def remap_label_set(label_set: tuple[int, ...]) -> list[int]:
            return remap_labels(label_set, source_taxonomy, model_taxonomy, alignment)

        document_count = 0
        for table in self._read_tokenized_split(classifier.tokenizer):
            self._validate_labels(pc.list_flatten(table["labels"]), unknown_labels)
            label_sets = [remap_label_set(tuple(label_set)) for label_set in table["labels"].to_pylist()]
            document_count += len(table)
            yield pa.table({"tokens": table["tokens"], "labels": pa.array(label_sets, INT32_LIST)})
        if not document_count:
            raise UserError(f"{self.name} has no {self.split} documents. Choose another --split.")

    def _read_tokenized_split(self, tokenizer: Tokenizer) -> Iterator[pa.Table]:
        if isinstance(self.documents, Dataset):
            yield from self.documents.read_tables(self.split)
            return
        for table in self.documents.read_tables():
            selected = table if self.split == ALL_SPLITS else table.filter(pc.equal(table["split"], self.split))
            if len(selected):
                yield tokenize_table(tokenizer, selected)

    def _find_unknown_labels(self) -> pa.Array:
        taxonomy = self.documents.taxonomy
        known_labels = {label for model in self.models for label in align_labels(taxonomy, model.taxonomy)}
        return pa.array([label for label in range(len(taxonomy)) if label not in known_labels], pa.int32())

    def _validate_labels(self, labels: pa.ChunkedArray, unknown_labels: pa.Array) -> None:
        matches = labels.filter(pc.is_in(labels, unknown_labels))
        if len(matches):
            raise UnknownLabelError(self.documents.taxonomy.format_path(matches[0].as_py()), self.models[0].taxonomy)
