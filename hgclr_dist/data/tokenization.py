"""Tokenizes blocks of documents on this machine's cores."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import pyarrow as pa

from hgclr_dist.data.external_sort import SpillFile
from hgclr_dist.iterators import limit_in_flight
from hgclr_dist.pretrained.tokenizer import Tokenizer

TOKENIZER_THREAD_COUNT = 2  # The tokenizer uses every core without the GIL, while the other thread converts a block.

TokenizeFunction = Callable[[Tokenizer, Iterable[pa.Table]], Iterator[pa.Table]]
"""Applies `tokenize_table` to each table, and yields the results in order."""


def tokenize_table(tokenizer: Tokenizer, table: pa.Table) -> pa.Table:
    """Replace the column `text` with `tokens`, unless the table is already tokenized."""
    if "tokens" in table.column_names:
        return table
    return _replace_text_column(table, tokenizer.encode(table["text"].to_pylist()))


def _replace_text_column(table: pa.Table, token_ids: pa.Array | pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index("text"), "tokens", token_ids)


def tokenize_locally(tokenizer: Tokenizer, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Tokenize tables in threads, and yield them in order."""
    with ThreadPoolExecutor(TOKENIZER_THREAD_COUNT) as executor:
        futures = (executor.submit(tokenize_table, tokenizer, table) for table in tables)
        for future in limit_in_flight(futures, TOKENIZER_THREAD_COUNT):
            yield future.result()


class BackgroundTokenizer:
    """Tokenizes blocks while the source is being parsed, which occupies only one core."""

    def __init__(self, tokenizer: Tokenizer, executor: Executor) -> None:
        self._tokenizer = tokenizer
        self._executor = executor
        self._spill_file = SpillFile()
        self._block_indices = itertools.count()
        self._future: Future[None] | None = None

    def submit_if_idle(self, texts: list[str]) -> None:
        """Start tokenizing the source's next block, or skip it if an earlier one is still in progress."""
        block_index = next(self._block_indices)
        if self._future is None or self._future.done():
            self._wait_for_block()
            self._future = self._executor.submit(self._tokenize_block, texts, block_index)

    def attach_tokens(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the source's blocks, with `tokens` instead of `text` in those that were not skipped."""
        self._wait_for_block()
        for block_index, table in enumerate(tables):
            token_table = next(self._spill_file.read_tables(block_index), None)
            yield table if token_table is None else _replace_text_column(table, token_table["tokens"])

    def _tokenize_block(self, texts: list[str], block_index: int) -> None:
        self._spill_file.write_table(pa.table({"tokens": self._tokenizer.encode(texts)}), block_index)

    def _wait_for_block(self) -> None:
        if self._future:
            self._future.result()
