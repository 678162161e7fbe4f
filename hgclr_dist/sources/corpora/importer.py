"""The importer type, and the parsing and splitting that the corpora share."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree

from hgclr_dist.sources.file_io import (
    MAX_ROW_LENGTH,
    decode_stream,
    is_archive_name,
    iter_archive_members,
    iter_lines,
    open_decompressed,
)
from hgclr_dist.sources.formats.rows import Row
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.graph import Taxonomy


@dataclass(frozen=True)
class CorpusImporter:
    """A corpus that consists of several files with different roles."""

    name: str
    taxonomy: Taxonomy | None
    read_rows: Callable[[], Iterator[Row]]


def split_randomly(items: list[int], held_out_count: int) -> tuple[list[int], list[int]]:
    """Return the remaining and the held-out items, as scikit-learn's `train_test_split(random_state=0)` does."""
    shuffled = [items[index] for index in np.random.RandomState(0).permutation(len(items))]
    return shuffled[held_out_count:], shuffled[:held_out_count]


def iter_stripped_lines(path: StoragePath) -> Iterator[str]:
    """Yield the non-blank lines of a UTF-8 file, without surrounding whitespace."""
    with open_decompressed(path) as stream:
        yield from filter(None, map(str.strip, iter_lines(decode_stream(stream, "utf-8"), str(path))))


def read_xml_articles(
    source: StoragePath,
    name_pattern: str,
    parse_article: Callable[[str, Element], Row | None],
    should_read: Callable[[str], bool] = lambda name: True,
) -> Iterator[Row]:
    """Yield a row for each XML file under `source` or in its archives. Entities are rejected, and no DTD is fetched.

    Args:
        source: A directory or an archive.
        name_pattern: A regular expression for the names of the XML files.
        parse_article: Receives a file's location and root element, and returns its row, or None to omit it.
        should_read: Selects files by their base name, before they are parsed.
    """
    for location, content in _iter_xml_files(source, name_pattern, should_read):
        try:
            row = parse_article(location, ElementTree.fromstring(content))
        except (ValueError, ElementTree.ParseError) as error:
            row = Row(location, {}, content.decode("latin-1"), f"The XML cannot be parsed: {error}")
        if row:
            yield row


def get_base_name(location: str) -> str:
    """Return the last component of a slash-separated path."""
    return location.rpartition("/")[2]


def join_paragraphs(elements: Iterable[Element]) -> str:
    """Return the text of XML elements, one per line."""
    return "\n".join(filter(None, ("".join(element.itertext()).strip() for element in elements)))


def _iter_xml_files(
    source: StoragePath, name_pattern: str, should_read: Callable[[str], bool]
) -> Iterator[tuple[str, bytes]]:
    for path in source.list_files_recursively():
        if is_archive_name(path.name):
            for name, content in iter_archive_members(path, name_pattern):
                if should_read(get_base_name(name)):
                    yield name, content
        elif re.search(name_pattern, path.name) and should_read(path.name):
            with open_decompressed(path) as stream:
                content = stream.read(MAX_ROW_LENGTH)
            yield path.name, content
