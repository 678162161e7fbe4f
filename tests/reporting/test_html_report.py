from html.parser import HTMLParser

import numpy as np

from hgclr_dist.artifacts.model_metadata import ModelMetadata
from hgclr_dist.artifacts.records import build_evaluation_record
from hgclr_dist.config.schema import Source
from hgclr_dist.evaluation.metrics import ThresholdSweep
from hgclr_dist.inference.decoding import LabelDecoder
from hgclr_dist.reporting.charts import get_color
from hgclr_dist.reporting.html_report import render_report
from hgclr_dist.taxonomy.alignment import merge_labels
from hgclr_dist.taxonomy.graph import Taxonomy
from tests.support import samples

ALLOWED_TAGS = "html meta title style h1 h2 p b br span mark table tr th td svg polyline circle text"
MARKUP = '"><img src=a><script>alert(1)</script> & b'


class ParsedPage(HTMLParser):
    """The elements of a page in order, each with its attributes and the text before its first child."""

    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.text = ""
        self._open_element = {"text": ""}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self._open_element = {"tag": tag, "text": "", **dict(attributes)}
        self.elements.append(self._open_element)

    def handle_endtag(self, tag):
        self._open_element = {"text": ""}

    def handle_data(self, text):
        self._open_element["text"] += text
        self.text += text

    def list_values(self, tag, key="text"):
        return [element.get(key) for element in self.elements if element["tag"] == tag]

    def list_rows(self):
        rows = []
        for element in self.elements:
            if element["tag"] == "tr":
                rows.append([])
            elif element["tag"] == "td":
                rows[-1].append(element["text"])
        return rows


def build_metadata(taxonomy, target_labels, predicted_labels):
    """Return metadata with the scores of documents that each have one label and its ancestors."""
    masks = np.array([np.isin(range(len(taxonomy)), path) for path in taxonomy.paths])
    sweep = ThresholdSweep(len(taxonomy), [0])
    sweep.add(np.where(masks[predicted_labels], 1, -1), masks[target_labels], LabelDecoder(taxonomy, None))
    return ModelMetadata(
        taxonomy=taxonomy,
        path_ends=None,
        max_tokens=8,
        tokenizer="",
        source=Source(),
        source_fingerprint="",
        step=1200,
        scores=sweep.compute_scores(taxonomy, "dev"),
    )


def test_report_of_trained_run_has_all_sections_and_no_external_resources(trained_run):
    page = ParsedPage((trained_run / "report.html").read_text())
    assert page.list_values("h2") == [
        "Scores",
        "Training",
        "Worst labels",
        "Most frequent confusions",
        "Label embeddings",
        "Kept tokens",
        "Settings",
    ]
    assert {element["tag"] for element in page.elements} == set(ALLOWED_TAGS.split())
    assert not any({"src", "href"} & element.keys() for element in page.elements)
    loss_line, *other_lines = page.list_values("polyline", "points")
    assert len(other_lines) == 3
    assert len(loss_line.split()) == min(len(samples.read_records(trained_run)), 100)


def test_render_report_escapes_labels_tokens_and_settings():
    taxonomy = Taxonomy.from_paths({(MARKUP, MARKUP): 1, ("plain",): 1})
    metadata = build_metadata(taxonomy, [2, 1], [1, 1])
    document = {"labels": [[MARKUP, MARKUP]], "pieces": [["un", False], [MARKUP, True], [MARKUP, False]]}
    diagnostics = {"map": [[0, 0], [1, 1], [2, 0]], "documents": [document]}
    records = [{"step": 1, "loss": 2, "classification": 1}, build_evaluation_record(1, metadata.scores, is_best=True)]
    page = ParsedPage(render_report(metadata, records, diagnostics, {"source": {"text": MARKUP}}))
    assert {element["tag"] for element in page.elements} == set(ALLOWED_TAGS.split())
    assert page.list_values("mark") == [MARKUP]
    assert f"{MARKUP} > {MARKUP}un{MARKUP}{MARKUP}\n" in page.text
    assert f"{MARKUP} > {MARKUP}" in page.list_values("title")
    assert [f"{MARKUP} > {MARKUP}", "plain", "1"] in page.list_rows()
    assert ["source.text", MARKUP] in page.list_rows()


def test_render_report_without_diagnostics_lists_scores_and_worst_labels():
    taxonomy = Taxonomy.from_paths({(name,): 1 for name in "abcd"})
    page = ParsedPage(render_report(build_metadata(taxonomy, [0, 0, 1, 2], [0, 0, 1, 1]), [], None, {}))
    assert "Label embeddings" not in page.list_values("h2")
    assert "step 1,200" in page.text
    assert "75.0% of 4 dev documents" in page.text
    assert [row for row in page.list_rows() if row] == [
        ["All levels", "4", "75.00", "41.67"],
        ["Level 1", "4", "75.00", "41.67"],
        ["At 0.5, without decoding", "4", "75.00", "41.67"],
        ["c", "0.0", "1", "0"],
        ["b", "66.7", "1", "2"],
        ["a", "100.0", "2", "2"],
        ["c", "b", "1"],
    ]


def test_render_report_appended_top_level_label_has_matching_legend_entry():
    taxonomy = merge_labels(Taxonomy.from_paths({("a", "x"): 1}), Taxonomy.from_paths({("b",): 1}))
    diagnostics = {"map": [[0, 0], [1, 1], [2, 0]], "documents": []}
    page = ParsedPage(render_report(build_metadata(taxonomy, [1], [1]), [], diagnostics, {}))
    assert page.list_values("circle", "fill") == [get_color(0), get_color(0), get_color(1)]
    assert page.list_values("b", "style") == [f"color:{get_color(0)}", f"color:{get_color(1)}"]
    assert "● a\n● b\n" in page.text
