"""The New York Times Annotated Corpus, from its XML files, a label vocabulary and a list of files for each split."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from hgclr_dist.config.schema import Split
from hgclr_dist.errors import UserError
from hgclr_dist.sources.corpora.importer import (
    CorpusImporter,
    get_base_name,
    iter_stripped_lines,
    join_paragraphs,
    read_xml_articles,
)
from hgclr_dist.sources.discovery import detect_split
from hgclr_dist.sources.formats.rows import Row
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.graph import Taxonomy

_MIN_CLASSIFIER_LENGTH = 3  # Components of a path, including the initial "Top".


def build_nyt_importer(source: StoragePath, vocabulary_path: StoragePath, entries: list[StoragePath]) -> CorpusImporter:
    """Return an importer for the articles under `source` that the split lists among `entries` name."""
    label_ids = {line for line in iter_stripped_lines(vocabulary_path) if "/" in line}
    split_lists = {path: split for path in entries if path.is_file() and (split := detect_split(path))}
    return CorpusImporter("NYT", _build_taxonomy(label_ids), lambda: _read_rows(source, label_ids, split_lists))


def _build_taxonomy(label_ids: set[str]) -> Taxonomy:
    parents = {}
    names = {}
    for label_id in label_ids:
        parent_id, _, name = label_id.rpartition("/")
        parents[label_id] = [parent_id] if parent_id in label_ids else []
        names[label_id] = name
    return Taxonomy.from_parents(parents, names)


def _read_rows(source: StoragePath, label_ids: set[str], split_lists: dict[StoragePath, Split]) -> Iterator[Row]:
    if "train" not in split_lists.values():
        raise UserError(f"{source} needs the three lists of NYT's files, with train, val and test in their names.")
    unread_splits = {
        get_base_name(line): split for path, split in split_lists.items() for line in iter_stripped_lines(path)
    }

    def parse_article(location: str, article: Element) -> Row:
        file_name = get_base_name(location)
        id_element = article.find("head/docdata/doc-id")
        fields = {
            "id": file_name.removesuffix(".xml") if id_element is None else id_element.get("id-string"),
            "text": join_paragraphs(article.iterfind("body/body.content/block[@class='full_text']/p")),
            "labels": sorted(_extract_label_ids(article) & label_ids),
        }
        return Row(location, fields, split=unread_splits.pop(file_name))

    yield from read_xml_articles(source, r"\d\.xml$", parse_article, lambda name: name in unread_splits)
    for name in unread_splits:
        error = f"A split list names this article and {len(unread_splits) - 1:,} others that were not found."
        yield Row(name, {}, error=error)


def _extract_label_ids(article: Element) -> set[str]:
    """Return an article's taxonomic classifiers with their ancestors, except for "Top"."""
    label_ids: set[str] = set()
    for classifier in article.iterfind(".//classifier[@type='taxonomic_classifier']"):
        components = (classifier.text or "").split("/")
        if len(components) >= _MIN_CLASSIFIER_LENGTH:
            label_ids.update("/".join(components[:length]) for length in range(2, len(components) + 1))
    return label_ids
