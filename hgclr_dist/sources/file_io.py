"""Opens a user's file as bytes, as lines of text, or as the members of an archive."""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO

import chardet
from fsspec.compression import compr as decompressors
from fsspec.utils import infer_compression

from hgclr_dist.errors import UserError, get_first_line
from hgclr_dist.storage.path import StoragePath

MAX_DOCUMENT_CHARACTERS = 10_000_000
MAX_ROW_LENGTH = 6 * MAX_DOCUMENT_CHARACTERS + 2**20  # A JSON escape has six characters.
LENGTH_LIMIT_MESSAGE = f"The limit for a document is {MAX_DOCUMENT_CHARACTERS:,} characters."
READ_CHUNK_SIZE = 2**16
COMPRESSION_SUFFIX_PATTERN = r"(\.(gz|bz2|xz|zst|zip))?$"

_MAX_ARCHIVE_NESTING = 2
# The encodings that Windows and Excel write, in any language. More candidates would only add wrong detections.
_CANDIDATE_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
    *(f"cp{code_page}" for code_page in range(1250, 1258)),
]


@contextmanager
def wrap_read_errors(path: StoragePath) -> Iterator[None]:
    """Convert the exception of a parser or a decompressor into a `UserError` that names `path`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The libraries' exceptions share no other base class.
        raise UserError(f"Cannot read {path}: {get_first_line(error)}") from None


@contextmanager
def open_decompressed(path: StoragePath) -> Iterator[IO[bytes]]:
    """Open a file for reading, and decompress it according to its suffix."""
    with wrap_read_errors(path), path.open() as stream:
        compression = infer_compression(path.name.lower())
        if compression == "zip" and len(zipfile.ZipFile(stream).namelist()) > 1:  # fsspec would read only the first.
            raise UserError(f"{path} contains several files. Extract it, and pass the directory.")
        yield decompressors[compression](stream, mode="rb")


def detect_encoding(path: StoragePath) -> str:
    """Return a text file's encoding, detected from its first chunk that is not plain ASCII."""
    with open_decompressed(path) as stream:
        chunks = iter(lambda: stream.read(READ_CHUNK_SIZE) + stream.readline(READ_CHUNK_SIZE), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii() or b"\0" in chunk), b"")
    if _is_mostly_utf8(sample):  # One invalid byte must not select a code page, which would garble every other row.
        return "utf-8"
    return chardet.detect(sample, include_encodings=_CANDIDATE_ENCODINGS, compat_names=False)["encoding"] or "utf-8"


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    multibyte_count = len(re.findall(r"[^\0-\x7f\ufffd]", text))
    return multibyte_count > 2 * text.count("\ufffd")


def decode_stream(stream: IO[bytes], encoding: str) -> TextIO:
    """Return a text stream in which undecodable bytes become surrogates, which `find_encoding_error` reports by row."""
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape")


def find_encoding_error(text: str) -> str | None:
    """Return an error message if `text` contains bytes that could not be decoded."""
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        return "The row has bytes that are invalid in the file's encoding. Save it as UTF-8, or set --source.encoding."
    return None


def iter_lines(stream: TextIO, file_name: str, first_line_number: int = 1) -> Iterator[str]:
    """Yield lines with their terminators. Raise `UserError` before an overlong one can exhaust memory."""
    for line_number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_LENGTH), ""), first_line_number):
        if len(line) == MAX_ROW_LENGTH:
            raise UserError(f"{file_name}, line {line_number}: The line is too long. {LENGTH_LIMIT_MESSAGE}")
        yield line


def is_archive_name(name: str) -> bool:
    """Return whether `name` is that of a tar file, compressed or not."""
    return bool(re.search(r"\.(tar(\.\w+)?|tgz)$", name))


def iter_archive_members(path: StoragePath, name_pattern: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each matching file in a tar archive or a nested one, without writing to disk."""

    def walk_archive(stream: IO[bytes], depth: int) -> Iterator[tuple[str, bytes]]:
        with tarfile.open(fileobj=stream, mode="r|*") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header in memory.
                content = archive.extractfile(member) if member.isfile() else None
                if not content or member.name.rpartition("/")[2].startswith("."):
                    continue
                if depth < _MAX_ARCHIVE_NESTING and is_archive_name(member.name):
                    yield from walk_archive(content, depth + 1)
                elif re.search(name_pattern, member.name, re.IGNORECASE):
                    if member.size > MAX_ROW_LENGTH:
                        raise UserError(f"{path}, {member.name}: The file is too long. {LENGTH_LIMIT_MESSAGE}")
                    yield member.name, content.read()
            # tarfile stops without an error at a corrupt header, or if the file is truncated between two members.
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise UserError(f"{path} is truncated or corrupt. Copy it again.")

    with open_decompressed(path) as stream:
        yield from walk_archive(stream, 0)
