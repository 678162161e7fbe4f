"""Rows from WebDataset shards."""

import itertools
from collections.abc import Iterator

from hgclr_dist.sources.file_io import find_encoding_error, iter_archive_members
from hgclr_dist.sources.formats.json_objects import try_parse_json
from hgclr_dist.sources.formats.rows import Row, format_invalid_object_error
from hgclr_dist.storage.path import StoragePath


def read_webdataset_rows(path: StoragePath) -> Iterator[Row]:
    """Yield a row for each sample: a .txt member, and a .json member with an object or only the labels."""
    members = iter_archive_members(path, r"\.(txt|json)$")
    for key, sample_members in itertools.groupby(members, lambda member: _get_sample_key(member[0])):
        texts_by_suffix = {
            name.lower().rpartition(".")[2]: content.decode("utf-8-sig", "surrogateescape")
            for name, content in sample_members
        }
        yield _parse_sample(key, texts_by_suffix)


def _get_sample_key(member_name: str) -> str:
    return member_name.rpartition(".")[0].removeprefix("./")


def _parse_sample(key: str, texts_by_suffix: dict[str, str]) -> Row:
    metadata = try_parse_json(texts_by_suffix.get("json", "{}"))
    fields = {"id": key} | (metadata if isinstance(metadata, dict) else {"labels": metadata})
    if "txt" in texts_by_suffix:
        fields["text"] = texts_by_suffix["txt"]
    raw_text = "\n".join(texts_by_suffix.values())
    error = format_invalid_object_error(texts_by_suffix["json"]) if metadata is None else find_encoding_error(raw_text)
    return Row(key, fields, raw_text, error)
