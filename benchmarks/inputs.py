"""The documents, encoders, datasets and settings that the benchmarks run on."""

import itertools
import json
import shutil
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import transformers
import yaml

from benchmarks.harness import Options
from hgclr_dist import Config, prepare
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.data.loader import BatchLoader
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.sources.reader import DocumentReader
from hgclr_dist.storage.path import StoragePath

Documents = list[dict[str, Any]]
"""Each has a `text` and its `labels`."""

PAPER_RECIPES = ("wos",)
WOS_LABEL_COUNT = 141
MAX_SOURCE_DOCUMENTS = 100_000
DEV_DOCUMENT_COUNT = 4
UNREACHABLE_INTERVAL = 10**9  # In steps or minutes.


def get_scratch_path(options: Options) -> StoragePath:
    """Return an unused path in the scratch directory."""
    return StoragePath(options.scratch) / uuid.uuid4().hex


def load_hf_tokenizer(encoder: str) -> Any:
    """Return an encoder's Hugging Face tokenizer."""
    return Tokenizer(download_model(encoder)).hf_tokenizer


def resolve_encoder(options: Options) -> str:
    """Return `options.encoder`, or a copy with random weights if it has none."""
    if any(download_model(options.encoder).glob("model*.safetensors")):
        return options.encoder
    return copy_with_random_weights(options)


def copy_with_random_weights(options: Options, **sizes: int) -> str:
    """Write a copy of `options.encoder` with random weights and with `sizes` in its config, and return its path."""
    directory = get_scratch_path(options).url
    shutil.copytree(download_model(options.encoder), directory, ignore=shutil.ignore_patterns("*.safetensors"))
    hf_config = transformers.AutoConfig.from_pretrained(directory, **sizes)
    transformers.AutoModel.from_config(hf_config).save_pretrained(directory)
    return directory


def write_random_encoder(directory: Path, sizes: dict[str, int], tokenizer: str | None) -> str:
    """Write a BERT with random weights. Without `tokenizer` its vocabulary is generated, so nothing is downloaded."""
    hf_config = transformers.BertConfig(**sizes)
    if tokenizer:
        hf_tokenizer = load_hf_tokenizer(tokenizer)
    else:
        reserved_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "field", "topic"]
        tokens = reserved_tokens + [str(index) for index in range(hf_config.vocab_size - len(reserved_tokens))]
        hf_tokenizer = transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    hf_tokenizer.save_pretrained(directory)
    transformers.BertModel(hf_config).save_pretrained(directory)
    return str(directory)


def sample_documents(options: Options, document_count: int) -> Documents:
    """Return generated documents, or a random sample of `options.data` that has repeats only if it must."""
    rng = np.random.default_rng(0)
    if options.data:
        documents = _read_training_documents(options.data)
        return [documents[index] for index in np.resize(rng.permutation(len(documents)), document_count)]
    vocabulary = load_hf_tokenizer(options.encoder).get_vocab()
    words = sorted(token for token in vocabulary if token.isalnum() and token.isascii())
    lengths = rng.gamma(7, 40, document_count).astype(int) + 1
    texts = (" ".join(words[index] for index in rng.integers(len(words), size=length)) for length in lengths)
    return assign_generated_labels([{"text": text} for text in texts], WOS_LABEL_COUNT)


def _read_training_documents(source: str) -> Documents:
    documents = (
        {"text": document.text, "labels": document.labels}
        for document in DocumentReader(source).read_documents()
        if document.split in (None, "train")
    )
    return list(itertools.islice(documents, MAX_SOURCE_DOCUMENTS))


def assign_generated_labels(documents: Documents, label_count: int) -> Documents:
    """Label the documents from a two-level taxonomy. With `label_count` documents or more, every label occurs."""
    top_level_count = round(label_count**0.4)
    leaves = itertools.cycle(range(label_count - top_level_count))
    return [
        document | {"labels": [[f"field {leaf % top_level_count}", f"topic {leaf}"]]}
        for document, leaf in zip(documents, leaves, strict=False)
    ]


def sample_training_documents(options: Options, *, world_size: int = 1, label_count: int | None = None) -> Documents:
    """Return enough documents for all steps to fall in one epoch. `label_count` replaces their labels."""
    consumed_count = world_size * options.batch_size * options.total_steps
    documents = sample_documents(options, max(consumed_count, options.min_documents, label_count or 0))
    return assign_generated_labels(documents, label_count) if label_count else documents


def encode_json_lines(documents: Iterable[dict[str, Any]]) -> bytes:
    """Return the content of a JSON Lines file."""
    return "".join(json.dumps(document) + "\n" for document in documents).encode()


def write_source(options: Options, documents: Documents) -> str:
    """Write `documents` as a training split, with a minimal dev split, and return the directory."""
    directory = get_scratch_path(options)
    (directory / "train.jsonl").write_atomically(encode_json_lines(documents))
    (directory / "dev.jsonl").write_atomically(encode_json_lines(documents[:DEV_DOCUMENT_COUNT]))
    return directory.url


def prepare_dataset(options: Options, documents: Documents) -> Dataset:
    """Prepare a dataset whose training split is `documents`."""
    source = write_source(options, documents)
    directory = get_scratch_path(options)
    return prepare(Config.load(data=source, out=directory.url, model={"encoder": resolve_encoder(options)}))


def build_config(options: Options, dataset: Dataset, recipes: Sequence[str] = PAPER_RECIPES) -> Config:
    """Return settings for the benchmark's steps on one worker, with no evaluation or checkpoint between them."""
    return Config.load(
        *recipes,
        data=dataset.directory.url,
        out=get_scratch_path(options).url,
        model={"encoder": dataset.encoder, "max_tokens": None},
        train={
            "batch_size": options.batch_size,
            "micro_batch_size": options.micro_batch_size,
            "max_steps": options.total_steps,
            "eval_every": UNREACHABLE_INTERVAL,
            "checkpoint_minutes": UNREACHABLE_INTERVAL,
        },
        cluster={"workers": 1},
    )


def write_recipe(options: Options, config: Config) -> str:
    """Write `config` as a recipe, and return its path."""
    path = get_scratch_path(options)
    path.write_atomically(yaml.safe_dump(config.get_explicit_settings()).encode())
    return path.url


def open_dataset(config: Config) -> Dataset:
    """Open the dataset of a config from `build_config`."""
    return Dataset.open(StoragePath(str(config.data)))


def read_step_documents(config: Config, steps: range) -> pa.Table:
    """Return the documents that `train` reads in these steps."""
    dataset = open_dataset(config)
    loader = BatchLoader(dataset, config.train, dataset.max_tokens, 0, 1)
    return pa.concat_tables(loader.read_documents(step, range(config.train.batch_size)) for step in steps)


def read_shuffled_batches(config: Config, options: Options) -> list[pa.Table]:
    """Return a baseline's batch for each step. Its timed steps have the same documents as those of `train`.

    The documents are shuffled, because `BatchLoader` balances the lengths of its batches and a baseline's does not.
    """
    batches = []
    for steps in filter(None, (range(options.warmup), options.timed_steps)):
        table = read_step_documents(config, steps)
        table = table.take(np.random.default_rng(0).permutation(len(table)))
        batches += [table.slice(start, options.batch_size) for start in range(0, len(table), options.batch_size)]
    return batches


def get_lengths(documents: pa.Table) -> list[int]:
    """Return the token count of each tokenized document."""
    return [len(input_ids) for input_ids in documents["tokens"].to_pylist()]
