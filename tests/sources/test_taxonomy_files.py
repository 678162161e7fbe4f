import pytest
from hypothesis import given
from hypothesis import strategies as st

from hgclr_dist import UserError
from hgclr_dist.sources.taxonomy_files.reader import read_taxonomy
from hgclr_dist.storage.path import StoragePath
from tests.support.layouts import (
    format_test_id,
    serialize_delimited,
    serialize_json_lines,
    serialize_parquet,
    serialize_workbook,
    write_file,
)
from tests.support.strategies import SEEDED, dags

ADJACENCY_LIST = "Root\tA\tC\nA\tB\n"
TABLE = [
    {"id": "007", "parent_id": "", "name": "Cars", "description": "On four wheels"},
    {"id": "1.10", "parent_id": "007", "name": "Other", "description": ""},
    {"id": "NA", "parent_id": "", "name": "Food, drink", "description": ""},
    {"id": "x/1", "parent_id": "NA", "name": "Other", "description": "The rest"},
]
CSV = serialize_delimited(TABLE)
TSV = serialize_delimited(TABLE, "\t")
PATHS = {("Cars",), ("Cars", "Other"), ("Food, drink",), ("Food, drink", "Other")}


def parse_taxonomy(directory, content, file_name="t.tsv"):
    return read_taxonomy(StoragePath(str(write_file(directory, file_name, content))))


def get_parent_ids(taxonomy):
    return {label.id: {taxonomy.labels[parent].id for parent in label.parents} for label in taxonomy.labels}


def get_name_paths(taxonomy):
    return {tuple(taxonomy.get_names(path)) for path in taxonomy.paths}


@pytest.mark.parametrize(
    "content",
    [
        "A\tB\t\r\n\r\nroot\t C \tA\r\n".encode("utf-8-sig"),
        ADJACENCY_LIST.encode("utf-16"),
        "parent\tchild\nRoot\tA\nRoot\tC\nA\tB\nA\tB\n",
        "parent\tchild\n" + ADJACENCY_LIST,
        "child,parent\nB,A\nC,\n",
        "parent,child\nA,B\nRoot,C\n",
        '"Root"\t"A"\t"C"\n"A"\t"B"\n',
        ADJACENCY_LIST.replace("\t", ";"),
        ADJACENCY_LIST.replace("\t", ", "),
        ADJACENCY_LIST.replace("\nA", "\na"),
        "My labels\n\n" + ADJACENCY_LIST,
        f"```\n{ADJACENCY_LIST}```\n",
        "```csv\nchild,parent\nB,A\nC,\n```\n",
        "# a comment\n" + ADJACENCY_LIST + "B\n",
    ],
)
def test_adjacency_or_edge_list_with_export_quirk_yields_same_graph(tmp_path, content):
    assert get_parent_ids(parse_taxonomy(tmp_path, content)) == {"A": set(), "B": {"A"}, "C": set()}


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("t.csv", serialize_delimited(TABLE[::-1])),
        ("t.csv", serialize_delimited(TABLE, ";").replace(";;", ";NULL;").replace("drink;\n", "drink\n")),
        ("t.tsv", TSV.partition("\n")[2]),
        ("t.tsv", "Relational ID System\t\t\r\n" + TSV.replace("id\tparent_id", "Unique ID\tParent")),
        ("t.csv", CSV.partition("\n")[2]),
        ("t.csv", f"```csv\n{CSV}```\n"),
        ("t.jsonl", serialize_json_lines(TABLE)),
        ("t.parquet", serialize_parquet(TABLE)),
        ("t.xlsx", serialize_workbook(labels=TABLE)),
    ],
    ids=format_test_id,
)
def test_table_in_any_format_preserves_ids_names_and_descriptions(tmp_path, file_name, content):
    taxonomy = parse_taxonomy(tmp_path, content, file_name)
    actual = {label.id: (label.name, label.description) for label in taxonomy.labels}
    assert actual == {row["id"]: (row["name"], row["description"]) for row in TABLE}
    assert get_name_paths(taxonomy) == PATHS


@pytest.mark.parametrize(
    "content",
    [
        "Cars > Other\nFood, drink > Other\n",
        "```text\nCars > Other\nFood, drink > Other\n```\n",
        "# Version: 2021\n1 - Cars\n2 - Cars > Other\n3 - Food, drink\n4 - Food, drink > Other\n",
        "Our products\n1 \u2013 Cars > Other\n2 - Food, drink > Other\n",
        'Category\nCars > Other\n"Food, drink > Other"\n',
        "1\tCars > Other\n2\tFood, drink > Other\n",
        "1\tCars\t\n2\tCars\tOther\n3\tFood, drink\tOther\n",
        "Cars\nCars##Other\nFood, drink\nFood, drink##Other\n",
        'Level 1,Level 2\nCars,Other\n"Food, drink",Other\n',
        'id,path\n1,Cars/Other\n2,"Food, drink/Other"\n',
    ],
)
def test_path_list_in_any_layout_yields_same_tree(tmp_path, content):
    assert get_name_paths(parse_taxonomy(tmp_path, content, "t.txt")) == PATHS


def test_path_list_with_number_prefixes_uses_them_as_ids(tmp_path):
    assert get_parent_ids(parse_taxonomy(tmp_path, "01 - A\n2 - A > B - C\n")) == {"01": set(), "2": {"01"}}


def test_parent_na_is_label_in_edge_list_and_null_in_named_table(tmp_path):
    assert get_parent_ids(parse_taxonomy(tmp_path, "child,parent\nUS,NA\n")) == {"NA": set(), "US": {"NA"}}
    assert get_parent_ids(parse_taxonomy(tmp_path, "id,parent,name\n1,NA,US\n")) == {"1": set()}


def test_rcv1_hierarchy_uses_descriptions_as_names(tmp_path):
    content = (
        "parent: None   child: Root   child-description: No Description\n"
        "parent: CX     child: C1     child-description: PLANS/AIMS\n"
        "parent: Root   child: CX     child-description: FIRMS \n"
    )
    taxonomy = parse_taxonomy(tmp_path, content)
    assert get_parent_ids(taxonomy) == {"CX": set(), "C1": {"CX"}}
    assert get_name_paths(taxonomy) == {("FIRMS",), ("FIRMS", "PLANS/AIMS")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("A,B\nB,C\n", "no tabs"),
        ("A\tRoot\nC\tRoot\nB\tA\n", "Root is listed as a child"),
        (ADJACENCY_LIST + "D\tE\n", "'D' is not listed"),
        (ADJACENCY_LIST + "My labels\n", "'My labels' has no tab"),
        ("id,parent,name\n1,,A\n2,9,B\n", "parent '9' of '2' has no row"),
        ("id,parent,name\n1,,A\n1,,B\n", "belongs to both 'A' and 'B'"),
        ("id,parent,name\n1,2,A\n2,1,B\n", "has a cycle"),
        ("", "contains no labels"),
        ("id,parent,name\n", "contains no labels"),
        ("a\tb\n" * 600_000, "limit is 32,768"),
    ],
    ids=format_test_id,
)
def test_invalid_or_ambiguous_taxonomy_reports_file_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"t\.tsv.*{message}"):
        parse_taxonomy(tmp_path, content)


@SEEDED
@given(dags(), st.randoms(use_true_random=False))
def test_any_dag_round_trips_through_each_layout(tmp_path_factory, dag, rng):
    directory = tmp_path_factory.mktemp("dag")
    parents = {f"urn:x:{label}": [f"urn:x:{parent}" for parent in dag[label]] for label in dag}
    edges = [(label, parent) for label in parents for parent in parents[label] or [""]]
    rng.shuffle(edges)
    row_per_edge = [{"id": label, "parent": parent, "name": "Same"} for label, parent in edges]
    row_per_label = [{"id": label, "parents": "|".join(parents[label]), "name": label[-2:]} for label in parents]
    adjacency_list = "".join(f"{parent or 'Root'}\t{label}\n" for label, parent in edges)
    for content in (adjacency_list, serialize_delimited(row_per_edge), serialize_delimited(row_per_label, ";")):
        assert get_parent_ids(parse_taxonomy(directory, content)) == {label: set(parents[label]) for label in parents}
