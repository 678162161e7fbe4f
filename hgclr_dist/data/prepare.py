"""Creates a dataset: tokenizes the documents, shuffles them through temporary files, and writes shards."""

import itertools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc

from hgclr_dist.artifacts.dataset import Dataset, is_dataset
from hgclr_dist.artifacts.shards import Shard, write_shard
from hgclr_dist.config.schema import DEFAULT_ENCODER, SPLITS, Config
from hgclr_dist.data.corpus import Corpus, build_corpus
from hgclr_dist.data.external_sort import HashPartitionedSorter
from hgclr_dist.data.statistics import StatisticsAccumulator
from hgclr_dist.data.tokenization import BackgroundTokenizer, TokenizeFunction, tokenize_locally
from hgclr_dist.errors import UserError, redact_credentials
from hgclr_dist.iterators import limit_in_flight
from hgclr_dist.pretrained.download import download_model, resolve_model_name
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.runtime.ragged import ceil_div
from hgclr_dist.sources.discovery import UNFINISHED_FILE_NAME
from hgclr_dist.sources.reader import DocumentReader, DocumentSource
from hgclr_dist.storage.lock import LOCK_NAME, LeaseLock
from hgclr_dist.storage.path import StoragePath

DOCUMENTS_PER_SHARD = 4096
# About this many documents of up to REFERENCE_LENGTH tokens are sorted in memory at once, and fewer longer ones.
DOCUMENTS_PER_PARTITION = 8 * DOCUMENTS_PER_SHARD
REFERENCE_LENGTH = 512
WRITER_THREAD_COUNT = 4


def create_dataset(
    config: Config, documents: DocumentSource, directory: StoragePath, tokenize: TokenizeFunction = tokenize_locally
) -> Dataset:
    """Prepare `documents` as a new dataset in `directory`, which this locks while it writes.

    Raises:
        UserError: The source is invalid, or `directory` is in use.
    """
    _validate_output_directory(directory)
    reader = DocumentReader(documents, config.source)
    taxonomy = reader.read_taxonomy(config.taxonomy)
    encoder_name = config.model.encoder or DEFAULT_ENCODER
    tokenizer = Tokenizer(download_model(encoder_name), config.model.max_tokens)
    with ThreadPoolExecutor(1) as executor:
        background_tokenizer = BackgroundTokenizer(tokenizer, executor)
        corpus = build_corpus(reader, taxonomy, on_texts=background_tokenizer.submit_if_idle)
    _validate_trainable(corpus)
    with LeaseLock(directory) as lock:
        _validate_output_directory(directory)
        _remove_stale_shards(directory)
        (directory / UNFINISHED_FILE_NAME).write_atomically(b"")
        tables = tokenize(tokenizer, background_tokenizer.attach_tokens(corpus.read_tables()))
        dataset = _write_documents(corpus, tables, directory, encoder_name, tokenizer)
        lock.validate_held(refresh=True)
        dataset.publish()
        (directory / UNFINISHED_FILE_NAME).remove()
    return dataset


def _validate_output_directory(directory: StoragePath) -> None:
    """Accept a directory that is missing or empty, or that an interrupted preparation left."""
    message = f"{directory} already exists, and is never overwritten. Choose another --out"
    if is_dataset(directory):
        raise UserError(f"{message}, or add to it with --append.")
    file_names = {path.name for path in directory.list_directory() if LOCK_NAME not in path.name}
    if directory.is_file() or (file_names and UNFINISHED_FILE_NAME not in file_names):
        raise UserError(f"{message}.")
    directory.validate_writable()


def _validate_trainable(corpus: Corpus) -> None:
    source_name = corpus.reader.name
    if "train" not in corpus.scan.provided_splits:
        split_names = " and ".join(sorted(corpus.scan.provided_splits))
        raise UserError(f"{source_name} has {split_names} documents, but no `train` split.")
    if not corpus.splits.has_training_labels:
        raise UserError(f"No training document in {source_name} has a label, so there is nothing to learn.")


def _remove_stale_shards(directory: StoragePath) -> None:
    """Delete the shards of a preparation that was killed."""
    for path in directory.list_directory():
        if re.fullmatch(r"(train|dev|test)-\d{6}\.tar", path.name):
            path.remove()


def _write_documents(
    corpus: Corpus, tables: Iterable[pa.Table], directory: StoragePath, encoder_name: str, tokenizer: Tokenizer
) -> Dataset:
    """Write the shards, and return the dataset without publishing it."""
    statistics = StatisticsAccumulator(corpus.taxonomy, tokenizer.max_tokens, corpus.scan.document_count)
    sorter = build_shuffle_sorter(corpus.scan.document_count, tokenizer.max_tokens)
    for table in tables:
        statistics.add_table(table)
        sorter.add_table(table)
    reader = corpus.reader
    text_columns = reader.columns.text if reader.columns else None
    return Dataset(
        directory=directory,
        taxonomy=corpus.taxonomy,
        splits=write_shards(sorter, directory),
        encoder=redact_credentials(resolve_model_name(encoder_name)),
        tokenizer_fingerprint=tokenizer.fingerprint,
        max_tokens=tokenizer.max_tokens,
        source=reader.config.model_copy(update={"text": text_columns, "skip_to": None, "encoding": None}),
        source_fingerprint=corpus.scan.fingerprint,
        label_fingerprint=corpus.splits.label_fingerprint,
        notes=corpus.describe_source(),
        **statistics.compute_statistics(),
    )


def build_shuffle_sorter(document_count: int, max_tokens: int) -> HashPartitionedSorter:
    """Return a sorter whose partitions fit in memory. Their number determines the order of the documents."""
    token_count = document_count * max(max_tokens, REFERENCE_LENGTH)
    return HashPartitionedSorter(ceil_div(token_count, DOCUMENTS_PER_PARTITION * REFERENCE_LENGTH))


def write_shards(
    sorter: HashPartitionedSorter, directory: StoragePath, name_suffix: str = ""
) -> dict[str, list[Shard]]:
    """Write the sorter's rows to files named `{split}-{index}{name_suffix}.tar`, and return each split's shards."""
    shard_indices = {split: itertools.count() for split in SPLITS}
    shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
    with ThreadPoolExecutor(WRITER_THREAD_COUNT) as executor:

        def submit_writes() -> Iterator[tuple[str, Future[Shard]]]:
            for split, table in _iter_shard_tables(sorter):
                file_name = f"{split}-{next(shard_indices[split]):06d}{name_suffix}.tar"
                yield split, executor.submit(write_shard, directory, file_name, table)

        for split, future in limit_in_flight(submit_writes(), WRITER_THREAD_COUNT):
            shards[split].append(future.result())
    return shards


def _iter_shard_tables(sorter: HashPartitionedSorter) -> Iterator[tuple[str, pa.Table]]:
    """Yield each shard's split and rows. Only the last shard of a split has fewer than `DOCUMENTS_PER_SHARD`."""
    remainders: dict[str, pa.Table] = {}
    for partition in sorter.read_partitions():
        for split in SPLITS:
            table = partition.filter(pc.equal(partition["split"], split))
            if split in remainders:
                table = pa.concat_tables([remainders[split], table])
            remainder_start = len(table) - len(table) % DOCUMENTS_PER_SHARD
            for start in range(0, remainder_start, DOCUMENTS_PER_SHARD):
                yield split, table.slice(start, DOCUMENTS_PER_SHARD)
            remainders[split] = table.slice(remainder_start)
    yield from ((split, table) for split, table in remainders.items() if len(table))
