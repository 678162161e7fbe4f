"""Finds a source's files, and the split that each file's name implies."""

import re
from typing import NamedTuple

from hgclr_dist.config.schema import Split
from hgclr_dist.errors import UserError
from hgclr_dist.sources.columns import SPLIT_ALIASES
from hgclr_dist.sources.formats.detection import FileFormat, detect_format
from hgclr_dist.storage.path import StoragePath

UNFINISHED_FILE_NAME = ".preparing"
"""Exists in a dataset's directory until its manifest is published."""

_TAXONOMY_NAME = re.compile(r"^taxonomy\.|\.taxo?nomy$")  # HiAGM's file for WOS is named wos.taxnomy.
_IGNORED_PREFIXES = (".", "_", "~$")  # Hidden files, Spark's status files and Excel's lock files.


class DocumentFile(NamedTuple):
    """A file of documents, and the split that its path implies."""

    path: StoragePath
    split: Split | None


def detect_split(path: StoragePath) -> Split | None:
    """Return the split that a word of the file's name refers to, if any."""
    words = re.findall("[a-z]+", path.name.lower())
    splits = {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}
    if len(splits) > 1:
        raise UserError(f"{path} could belong to the split {' or '.join(sorted(splits))}. Rename it.")
    return next(iter(splits), None)


def find_document_files(source: StoragePath) -> list[DocumentFile]:
    """Return the files of documents that a file, a directory or a glob refers to.

    Raises:
        UserError: There are none, or it is ambiguous which to read.
    """
    if source.is_file():
        return [DocumentFile(source, None)]
    if entries := source.list_directory():
        return _select_directory_files(source, entries)
    matches = source.expand_glob()
    if not matches:
        raise UserError(f"{source} does not exist, or is empty. Pass a file, a glob or a directory of documents.")
    return [DocumentFile(path, detect_split(path) if len(matches) > 1 else None) for path in matches]


def find_taxonomy_file(directory: StoragePath) -> StoragePath | None:
    """Return the taxonomy file in `directory`, if any. Raise `UserError` if there are several."""
    matches = [path for path in directory.list_directory() if _is_taxonomy_file(path)]
    if len(matches) > 1:
        names = f"{matches[0].name} and {matches[1].name}"
        raise UserError(f"{directory} contains the taxonomies {names}. Pass one as --taxonomy.")
    return next(iter(matches), None)


def _select_directory_files(directory: StoragePath, entries: list[StoragePath]) -> list[DocumentFile]:
    if any(entry.name == UNFINISHED_FILE_NAME for entry in entries):
        raise UserError(f"{directory} is an unfinished dataset. Run `hgclr prepare` again, or wait for it to end.")
    files = [DocumentFile(entry, detect_split(entry)) for entry in entries if _is_document_file(entry)]
    for entry in entries:
        if split := SPLIT_ALIASES.get(entry.name.lower()):
            files += [DocumentFile(path, split) for path in entry.list_directory() if _is_document_file(path)]
    if not files:
        raise UserError(f"{directory} contains no file of documents. The formats are: {', '.join(FileFormat)}.")
    if any(file.split for file in files):  # The others may be the unsplit corpus, such as wos_total.json.
        files = [file for file in files if file.split]
    formats_by_split: dict[Split | None, set[FileFormat | None]] = {}
    for file in files:
        formats_by_split.setdefault(file.split, set()).add(detect_format(file.path))
    selected_formats = {split: _select_format(directory, formats) for split, formats in formats_by_split.items()}
    return [file for file in files if detect_format(file.path) == selected_formats[file.split]]


def _select_format(directory: StoragePath, formats: set[FileFormat | None]) -> FileFormat | None:
    """Choose among the formats of one split: JSON is usually converted from the others, and text files are notes."""
    if FileFormat.JSON in formats:
        return FileFormat.JSON
    candidates = formats - {FileFormat.TEXT} or formats
    if len(candidates) > 1:
        names = " and ".join(sorted(map(str, candidates)))
        raise UserError(f"{directory} contains {names} files, which may be duplicates. Pass a file or a glob.")
    return next(iter(candidates))


def _is_taxonomy_file(path: StoragePath) -> bool:
    return bool(_TAXONOMY_NAME.search(path.name.lower()))


def _is_document_file(path: StoragePath) -> bool:
    return bool(detect_format(path)) and not path.name.startswith(_IGNORED_PREFIXES) and not _is_taxonomy_file(path)
