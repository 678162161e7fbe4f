"""Recognizes RCV1 and NYT by their label files."""

import re

from hgclr_dist.sources.corpora.importer import CorpusImporter
from hgclr_dist.sources.corpora.nyt import build_nyt_importer
from hgclr_dist.sources.corpora.rcv1 import build_rcv1_importer
from hgclr_dist.sources.file_io import COMPRESSION_SUFFIX_PATTERN, is_archive_name, open_decompressed
from hgclr_dist.sources.formats.detection import FileFormat, detect_format
from hgclr_dist.storage.path import StoragePath


def detect_corpus(source: StoragePath) -> CorpusImporter | None:
    """Return an importer if `source` is a corpus's directory, or an archive in it, that has not been converted."""
    is_archive = is_archive_name(source.name) and source.is_file()
    entries = (source.parent if is_archive else source).list_directory()
    qrels_path = _find_file(entries, "rcv1-v2.topics.qrels")
    vocabulary_path = _find_file(entries, "nyt_label.vocab")
    if qrels_path and not _is_converted(entries):
        return build_rcv1_importer(source, qrels_path, _find_file(entries, "rcv1.topics.hier.orig"))
    if vocabulary_path and not _is_converted(entries):
        return build_nyt_importer(source, vocabulary_path, entries)
    return None


def _find_file(entries: list[StoragePath], name: str) -> StoragePath | None:
    pattern = re.escape(name) + COMPRESSION_SUFFIX_PATTERN
    return next((path for path in entries if re.fullmatch(pattern, path.name.lower())), None)


def _is_converted(entries: list[StoragePath]) -> bool:
    """Return whether a file contains JSON documents. NYT's lists of file names have the suffix .json too."""
    for path in entries:
        if detect_format(path) == FileFormat.JSON:
            with open_decompressed(path) as stream:
                if b"{" in stream.read(16):
                    return True
    return False
