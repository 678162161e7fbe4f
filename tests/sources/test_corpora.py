"""RCV1 and NYT are licensed, so their fixtures are written here in the published layouts."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import train_test_split

from hgclr_dist import UserError
from hgclr_dist.sources.corpora import rcv1
from hgclr_dist.sources.reader import DocumentReader
from hgclr_dist.sources.taxonomy_files.reader import read_taxonomy
from hgclr_dist.storage.path import StoragePath
from tests.support.layouts import parse_source, serialize_tar, serialize_workbook, write_file

RAW_DIRECTORY = Path(__file__).parents[3] / "shared/data/raw"
requires_raw_files = pytest.mark.skipif(not RAW_DIRECTORY.is_dir(), reason="needs the raw files beside the repository")

RCV1_ARTICLE = """<?xml version="1.0" encoding="iso-8859-1" ?>{doctype}
<newsitem itemid="{article_id}"><title>UK: not read</title><headline>Café opens</headline>
<text><p>One &amp; two.</p><p>Three.</p></text>
<metadata><codes class="bip:topics:1.0"><code code="C2"/></codes></metadata></newsitem>"""
RCV1_HIERARCHY = """parent: None child: Root child-description: No Description
parent: Root child: CX child-description: FIRMS
parent: CX child: C1 child-description: PLANS
parent: CX child: C2 child-description: LAW
"""
RCV1_LABELED_IDS = range(7, 31)
NYT_ARTICLE = """<?xml version="1.0" encoding="UTF-8"?><!DOCTYPE nitf SYSTEM "{dtd_path}">
<nitf><head><docdata><doc-id id-string="{article_id}"/><identified-content>
<classifier type="descriptor">Top/News/Sports</classifier>
<classifier type="taxonomic_classifier">Top/Opinion</classifier>
<classifier type="taxonomic_classifier">Top/News/World/Atlantis</classifier></identified-content></docdata></head>
<body><body.content><block class="lead_paragraph"><p>Lead.</p></block>
<block class="full_text"><p>Lead.</p><p>More.</p></block></body.content></body></nitf>"""


def write_rcv1(directory, *, is_archived, doctype=""):
    """Write the labeled articles and one unlabeled article, in descending order of id."""
    files = {}
    for article_id in [*reversed(RCV1_LABELED_IDS), 6]:
        article = RCV1_ARTICLE.format(doctype=doctype, article_id=article_id)
        files[f"rcv1/19960820/{article_id}newsML.xml"] = article.encode("latin-1")
    if is_archived:
        files = {"rcv1.tar.xz": serialize_tar(files, "w:xz")}
    files["rcv1-v2.topics.qrels"] = "".join(f"CX {number} 1\nC1 {number} 1\n" for number in RCV1_LABELED_IDS)
    files["rcv1.topics.hier.orig"] = RCV1_HIERARCHY
    for name, content in files.items():
        write_file(directory, name, content)


def write_nyt(directory):
    """Write four articles in nested archives, of which the split lists name three."""
    dtd_path = write_file(directory, "nitf.dtd", "parsing this would be an error")
    articles = {
        f"01/{article_id}.xml": NYT_ARTICLE.format(dtd_path=dtd_path, article_id=article_id)
        for article_id in (1001, 1002, 1003, 1004)
    }
    month_archive = serialize_tar(articles, "w:gz")
    write_file(directory, "nyt_corpus.tgz", serialize_tar({"data/2001/01.tgz": month_archive}, "w:gz"))
    write_file(directory, "nyt_label.vocab", "Root\nTop/Opinion\nTop/News\nTop/News/World\nTop/News/Sports\n")
    for split, article_id in (("train", 1001), ("val", 1002), ("test", 1003)):
        write_file(directory, f"idnewnyt_{split}.json", f"Nytimes/2001/{article_id}.xml\n")


def test_wos_table_gets_standard_splits_and_most_frequent_names(tmp_path):
    row_count = 53
    rows = []
    for index in range(row_count):
        area = " a rare spelling " if index < 4 else f" area {index % 2} "
        codes = {"Y1": "0", "Y2": str(index % 2), "Y": ""}
        rows.append(codes | {"Domain": "CS ", "area": area, "keywords": "k", "Abstract": f"text {index}"})
    indices = np.arange(row_count)
    np.random.RandomState(7).shuffle(indices)
    remaining_indices, test_indices = train_test_split(indices, test_size=0.2, random_state=0)
    _, dev_indices = train_test_split(remaining_indices, test_size=0.2, random_state=0)
    expected_splits = dict.fromkeys(test_indices, "test") | dict.fromkeys(dev_indices, "dev")

    documents = DocumentReader(write_file(tmp_path, "Data.xlsx", serialize_workbook(abstracts=rows))).read_documents()
    assert [(document.id, document.text, document.labels, document.split) for document in documents] == [
        (index + 1, f"text {index}", (("CS", f"area {index % 2}"),), expected_splits.get(index, "train"))
        for index in range(row_count)
    ]


@requires_raw_files
def test_real_wos_table_yields_published_labels():
    lines = (RAW_DIRECTORY / "wos_total.json").read_text().splitlines()
    expected_paths = [[tuple(json.loads(line)["doc_label"])] for line in lines]
    assert [document.paths for document in parse_source(RAW_DIRECTORY / "Data1k.txt")] == expected_paths


@requires_raw_files
@pytest.mark.parametrize(
    ("file_name", "label_count"),
    [("wos.taxnomy", 141), ("rcv1.taxonomy", 103), ("rcv1.topics.hier.orig", 103), ("nyt.taxonomy", 166)],
)
def test_real_taxonomy_has_published_size(file_name, label_count):
    assert len(read_taxonomy(StoragePath(str(RAW_DIRECTORY / file_name)))) == label_count


@pytest.mark.parametrize(("is_archived", "source_name"), [(False, ""), (True, ""), (True, "rcv1.tar.xz")])
def test_rcv1_uses_corrected_labels_and_trains_on_lowest_ids(tmp_path, monkeypatch, is_archived, source_name):
    monkeypatch.setattr(rcv1, "TRAIN_AND_DEV_COUNT", 20)
    monkeypatch.setattr(rcv1, "DEV_COUNT", 3)
    write_rcv1(tmp_path, is_archived=is_archived)
    source = tmp_path / source_name
    initial_paths = sorted(tmp_path.rglob("*"))

    text = "Café opens\nOne & two.\nThree."
    expected = [(str(article_id), text, [("FIRMS", "PLANS")]) for article_id in RCV1_LABELED_IDS]
    assert sorted(parse_source(source)) == sorted(expected)
    documents = sorted(DocumentReader(source).read_documents(), key=lambda document: document.id)
    splits = [document.split for document in documents]
    _, dev_indices = train_test_split(range(20), test_size=3, random_state=0)
    assert splits[:20] == ["dev" if index in dev_indices else "train" for index in range(20)]
    assert splits[20:] == ["test"] * 4
    assert sorted(tmp_path.rglob("*")) == initial_paths


@pytest.mark.parametrize("definition", ['"expanded"', 'SYSTEM "rcv1-v2.topics.qrels"'])
def test_xml_entity_is_rejected(tmp_path, definition):
    write_rcv1(tmp_path, is_archived=True, doctype=f"<!DOCTYPE newsitem [<!ENTITY e {definition}>]>")
    with pytest.raises(UserError, match=r"newsML\.xml: The XML cannot be parsed: EntitiesForbidden"):
        parse_source(tmp_path)


def test_nyt_follows_split_lists_without_reading_dtd(tmp_path):
    write_nyt(tmp_path)
    expected = [(article_id, "Lead.\nMore.", [("News", "World")]) for article_id in ("1001", "1002", "1003")]
    assert parse_source(tmp_path) == expected
    assert [document.split for document in DocumentReader(tmp_path).read_documents()] == ["train", "dev", "test"]


def test_nyt_list_with_missing_article_is_rejected(tmp_path):
    write_nyt(tmp_path)
    write_file(tmp_path, "idnewnyt_test.json", "Nytimes/2001/1003.xml\nNytimes/2001/9.xml\n")
    with pytest.raises(UserError, match=r"9\.xml: A split list names this article"):
        parse_source(tmp_path)


def test_corpus_directory_with_converted_json_is_read_as_json(tmp_path):
    write_rcv1(tmp_path, is_archived=True)
    write_file(tmp_path, "rcv1_train.json", '{"text": "converted", "label": "A"}\n')
    assert [document.text for document in parse_source(tmp_path)] == ["converted"]
