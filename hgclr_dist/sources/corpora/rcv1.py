"""RCV1-V2, from Reuters' XML files and the corrected topic assignments."""

import re
import sys
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from hgclr_dist.config.schema import Split
from hgclr_dist.errors import UserError
from hgclr_dist.sources.corpora.importer import (
    CorpusImporter,
    iter_stripped_lines,
    join_paragraphs,
    read_xml_articles,
    split_randomly,
)
from hgclr_dist.sources.formats.rows import Row
from hgclr_dist.sources.taxonomy_files.reader import read_taxonomy
from hgclr_dist.storage.path import StoragePath

TRAIN_AND_DEV_COUNT = 23_149
DEV_COUNT = 2_316


def build_rcv1_importer(
    source: StoragePath, qrels_path: StoragePath, hierarchy_path: StoragePath | None
) -> CorpusImporter:
    """Return an importer for the articles under `source` that `qrels_path` assigns topics to."""
    taxonomy = read_taxonomy(hierarchy_path) if hierarchy_path else None
    return CorpusImporter("RCV1-V2", taxonomy, lambda: _read_rows(source, qrels_path))


def _read_rows(source: StoragePath, qrels_path: StoragePath) -> Iterator[Row]:
    topics_by_id = _read_topics(qrels_path)
    splits = _assign_train_and_dev(topics_by_id)

    def parse_article(location: str, article: Element) -> Row | None:
        article_id = int(article.get("itemid", ""))
        if article_id not in topics_by_id:
            return None
        text = join_paragraphs([*article.iterfind("headline"), *article.iterfind("text/p")])
        topics = topics_by_id.pop(article_id)  # A second copy of the article is omitted.
        fields = {"id": article_id, "text": text, "labels": list(topics)}
        return Row(location, fields, split=splits.get(article_id, "test"))

    yield from read_xml_articles(source, r"newsML\.xml$", parse_article)


def _read_topics(qrels_path: StoragePath) -> dict[int, tuple[str, ...]]:
    topics_by_id: dict[int, tuple[str, ...]] = {}
    for line in iter_stripped_lines(qrels_path):
        match = re.fullmatch(r"(\S+)\s+(\d+)\s+1", line)
        if not match:
            raise UserError(f"Each line of {qrels_path} must have the form 'E11 2286 1', got {line[:40]!r}.")
        article_id = int(match[2])
        topics_by_id[article_id] = (*topics_by_id.get(article_id, ()), sys.intern(match[1]))
    return topics_by_id


def _assign_train_and_dev(article_ids: Iterable[int]) -> dict[int, Split]:
    """Divide the lowest ids between train and dev. All other articles belong to test."""
    lowest_ids = sorted(article_ids)[:TRAIN_AND_DEV_COUNT]
    train_ids, dev_ids = split_randomly(lowest_ids, round(len(lowest_ids) * DEV_COUNT / TRAIN_AND_DEV_COUNT))
    ids_by_split: dict[Split, list[int]] = {"train": train_ids, "dev": dev_ids}
    return {article_id: split for split, ids in ids_by_split.items() for article_id in ids}
