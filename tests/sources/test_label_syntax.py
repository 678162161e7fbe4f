import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hgclr_dist import Source, UserError
from hgclr_dist.sources.label_syntax import infer_label_syntax
from tests.support.layouts import (
    MULTI_PATH_DOCUMENTS,
    build_string_rows,
    parse_source,
    serialize_delimited,
    serialize_json_lines,
    sort_paths,
    write_file,
    write_path_taxonomy,
)
from tests.support.strategies import SEEDED

NAMES = st.sampled_from(["Other", "I/O", "Toys, games", "1.10", "007", "NA", "x-ray", "R&D", "Age >65"])
PATHS = st.builds(lambda top, names: (top, *names), st.sampled_from("ABC"), st.lists(NAMES, min_size=1, max_size=3))


@SEEDED
@given(
    st.lists(st.lists(PATHS, min_size=1, max_size=3), min_size=1),
    st.sampled_from([" > ", " / ", "##", "--", "::"]),
    st.sampled_from(["|", ";", " ; ", ",", ", "]),
)
def test_inferred_syntax_round_trips_or_rejects_commas(paths_by_document, separator, delimiter):
    paths_by_document += [[(top, "Other")] for top in "ABC"]
    cells = [delimiter.join(map(separator.join, paths)) for paths in paths_by_document]
    try:
        syntax = infer_label_syntax(cells, Source())
    except UserError:
        assume("," in delimiter)
        syntax = infer_label_syntax(cells, Source(delimiter=","))
    assert [syntax.parse_paths(cell) for cell in cells] == paths_by_document


@pytest.mark.parametrize(
    ("sample", "separator", "delimiter"),
    [
        (["A|B", "B|A"], None, "|"),
        (["A|B", "A|C"], "|", None),
        (["A;B", "C"], ";", None),
        (["A;B", "C", "D"], None, None),
        (["A,B", "B,A"], None, ","),
        (["Toys, games", "Books"], None, None),
        (["I/O", "Disks", "Memory"], None, None),
        (["A", "A/B", "C", "D"], "/", None),
        ([("A|B", "A|C")], "|", None),
    ],
)
def test_inferred_syntax_follows_evidence_in_sample(sample, separator, delimiter):
    syntax = infer_label_syntax(sample, Source())
    assert (syntax.separator, syntax.delimiter) == (separator, delimiter)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["A|B", "B|C", "A|D", "B|E"], r"'A\|B'.*--source.delimiter '\|'.*--source.separator"),
        (["A||B", "B||C", "A||D", "B||E"], r"'A\|\|B'"),
        (["Toys, games", "Games"], "'Toys, games'.*--source.delimiter ','"),
    ],
)
def test_ambiguous_delimiter_is_rejected_with_example(cells, message):
    with pytest.raises(UserError, match=message):
        infer_label_syntax(cells, Source())


def test_duplicate_name_is_resolved_by_listed_parent(tmp_path):
    taxonomy_path = write_file(tmp_path, "t.csv", "id,parent,name\n1,,Food\n2,,Talk\n3,1,Other\n4,2,Other\n")
    rows = [{"token": ["a", "b"], "label": ["Other", "Talk"]}, {"token": ["c d"], "label": ["food", "Other"]}]
    documents = parse_source(write_file(tmp_path, "a.json", serialize_json_lines(rows)), taxonomy_path)
    assert [document.text for document in documents] == ["a b", "c d"]
    assert [document.paths for document in documents] == [[("Talk", "Other")], [("Food", "Other")]]
    with pytest.raises(UserError, match="could be 'Food > Other' or 'Talk > Other'"):
        parse_source([{"text": "x", "label": ["Food", "Talk", "Other"]}], taxonomy_path)


@pytest.mark.parametrize("delimiter", ["|", "; ", ",", ", "])
def test_label_string_with_known_taxonomy_is_split_into_its_labels(tmp_path, delimiter):
    content = serialize_delimited(build_string_rows(MULTI_PATH_DOCUMENTS, delimiter=delimiter))
    taxonomy_path = write_path_taxonomy(tmp_path, MULTI_PATH_DOCUMENTS)
    assert parse_source(write_file(tmp_path, "a.csv", content), taxonomy_path) == sort_paths(MULTI_PATH_DOCUMENTS)
