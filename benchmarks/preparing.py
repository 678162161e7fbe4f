"""Preparation, appending, one epoch and prediction, on a generated corpus with RCV1's size and taxonomy shape."""

import csv
import itertools
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import harness, inputs
from benchmarks.commands import measure_command
from benchmarks.harness import Options, Row
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.records import read_records
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.sources.reader import DocumentReader, batch_documents
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.graph import Taxonomy

RCV1_LEVEL_SIZES = (4, 55, 43, 1)
WORD_SEQUENCE_LENGTH = 2**20  # Each text is a slice of one random sequence of words.
PREDICTION_COUNTS = (10_000, 1_000_000)
PREDICTION_TOKENS = 16

# With these, reading the documents is a large part of an epoch.
TINY_ENCODER_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
EPOCH_FLAGS = (
    "--train.batch-size=512",
    "--train.max-epochs=1",
    "--train.no-head-start",
    "--model.max-tokens=8",
    "--cluster.workers=2",
)


def measure_large_corpus(options: Options) -> list[Row]:
    """Run the `preparing` suite. The `predict` variant needs the model that `epoch` trains."""
    source = write_corpus(options, range(options.corpus))
    dataset_directory = inputs.get_scratch_path(options)
    rows = {}
    if options.is_selected("bare tokenizer"):
        rows["bare tokenizer"] = harness.run_in_subprocess(_measure_tokenizer, options, source)
    output_flags = ("--out", dataset_directory.url)
    rows["prepare"] = measure_command("prepare", source, *output_flags, "--model.encoder", options.encoder)
    if options.is_selected("epoch"):
        run = RunDirectory(inputs.get_scratch_path(options))
        rows["epoch"] = _measure_epoch(options, dataset_directory, run)
        if options.is_selected("predict"):
            rows |= {f"predict {count}": _measure_prediction(options, run, count) for count in PREDICTION_COUNTS}
    if options.is_selected("append"):
        new_source = write_corpus(options, range(options.corpus, options.corpus + options.corpus // 100))
        rows["append 1%"] = measure_command("prepare", new_source, *output_flags, "--append")
    named_rows = [{"name": name} | row for name, row in rows.items()]
    return harness.add_ratios(named_rows, "seconds", rows["prepare"], "times prepare")


def write_corpus(options: Options, document_ids: range) -> Path:
    """Write a taxonomy and a CSV file sorted by label, and return their directory.

    The words follow Zipf's law, and each is one token.
    """
    rng = np.random.default_rng(document_ids.start)
    labels = _load_taxonomy(options).labels
    vocabulary = inputs.load_hf_tokenizer(options.encoder).get_vocab()
    words = [token for token in sorted(vocabulary, key=vocabulary.get) if token.isalpha() and token.isascii()]
    word_ranks = (len(words) ** rng.random(WORD_SEQUENCE_LENGTH)).astype(int) - 1
    word_sequence = [words[rank] for rank in word_ranks.tolist()]
    document_count = len(document_ids)
    lengths = rng.gamma(7, (options.tokens - 2) / 7, document_count).astype(int) + 1
    starts = rng.integers(WORD_SEQUENCE_LENGTH - 8 * options.tokens, size=document_count)
    second_labels = rng.integers(len(labels), size=document_count)

    directory = Path(inputs.get_scratch_path(options).url)
    directory.mkdir(parents=True)
    with (directory / "taxonomy.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "parent", "name"])
        for label in labels:
            writer.writerow([label.id, "|".join(labels[parent].id for parent in label.parents), label.name])
    with (directory / "documents.csv").open("w") as file:
        file.write("id,text,labels\n")
        for index, document_id in enumerate(document_ids):
            text = " ".join(word_sequence[starts[index] : starts[index] + lengths[index]])
            first_label = labels[index * len(labels) // document_count]
            file.write(f"{document_id},{text},{first_label.id}|{labels[second_labels[index]].id}\n")
    return directory


def _load_taxonomy(options: Options) -> Taxonomy:
    """Return the taxonomy in `options.taxonomy`, or by default one with `RCV1_LEVEL_SIZES`."""
    if taxonomy := DocumentReader([]).read_taxonomy(options.taxonomy):
        return taxonomy
    parents = {
        f"T{depth}.{index}": [f"T{depth - 1}.{index % RCV1_LEVEL_SIZES[depth - 1]}"] if depth else []
        for depth, level_size in enumerate(RCV1_LEVEL_SIZES)
        for index in range(level_size)
    }
    return Taxonomy.from_parents(parents, {label_id: label_id for label_id in parents})


def _measure_tokenizer(options: Options, source: Path) -> Row:
    """Time only the tokenizers library, on every tenth block, and extrapolate to the whole corpus."""
    backend = inputs.load_hf_tokenizer(options.encoder).backend_tokenizer
    seconds = 0.0
    timed_count = 0
    for block in itertools.islice(batch_documents(DocumentReader(source).read_documents()), 0, None, 10):
        texts = [document.text for document in block]
        start = time.perf_counter()
        backend.encode_batch_fast(texts)
        seconds += time.perf_counter() - start
        timed_count += len(block)
    return {"seconds": seconds * options.corpus / timed_count}


def _measure_epoch(options: Options, dataset_directory: StoragePath, run: RunDirectory) -> Row:
    encoder = inputs.copy_with_random_weights(options, **TINY_ENCODER_SIZES)
    flags = ("--data", dataset_directory.url, "--out", run.path.url, "--model.encoder", encoder, *EPOCH_FLAGS)
    return measure_command("train", *flags) | {
        "trained_documents": sum(record.get("documents", 0) for record in read_records(run.metrics_file)),
        "training_documents": Dataset.open(dataset_directory).count_documents("train"),
    }


def _measure_prediction(options: Options, run: RunDirectory, document_count: int) -> Row:
    source = write_corpus(replace(options, tokens=PREDICTION_TOKENS), range(document_count))
    return measure_command("predict", run.path.url, source, "--out", f"{inputs.get_scratch_path(options).url}.parquet")
