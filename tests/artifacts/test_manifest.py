import json

import pytest

from hgclr_dist import UserError
from hgclr_dist.artifacts.dataset import DATASET_FORMAT, Dataset
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.errors import CorruptFileError
from hgclr_dist.storage.path import StoragePath


@pytest.fixture
def manifest_fields(dataset):
    return json.loads((dataset.directory / DATASET_FORMAT.file_name).read_bytes())


def open_dataset(directory, manifest_content):
    (directory / DATASET_FORMAT.file_name).write_text(manifest_content)
    return Dataset.open(StoragePath(str(directory)))


def test_manifest_with_newer_version_requests_upgrade(manifest_fields, tmp_path):
    with pytest.raises(UserError, match=r"has version 3, and this release reads up to 2\. Upgrade hgclr-dist"):
        open_dataset(tmp_path, json.dumps(manifest_fields | {"version": 3, "new_field": 1}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "hgclr model"}, "has the format 'hgclr model', not 'hgclr dataset'"),
        ({"max_tokens": "many"}, "is corrupt: max_tokens: input should be a valid integer"),
        ({"splits": {"train": [{"name": "a.tar"}]}}, "is corrupt: splits.train.0.documents: field required"),
        ({"taxonomy": [{"id": "a"}]}, "is corrupt"),
        ({"version": "2"}, "is corrupt"),
    ],
)
def test_manifest_with_invalid_field_is_reported(manifest_fields, tmp_path, changes, message):
    with pytest.raises(CorruptFileError, match=rf"manifest\.json {message}"):
        open_dataset(tmp_path, json.dumps(manifest_fields | changes))


@pytest.mark.parametrize("content", ["", '{"format": "hgclr dataset", "ver', "[]", "{}", "null"])
def test_manifest_with_invalid_json_object_is_reported(tmp_path, content):
    with pytest.raises(CorruptFileError, match=r"manifest\.json is corrupt"):
        open_dataset(tmp_path, content)


def test_version_2_run_without_signature_gets_no_old_defaults(tmp_path):
    """A run that was interrupted while its source was being prepared has recorded no settings yet."""
    (tmp_path / "run.json").write_text(json.dumps({"format": "hgclr run", "version": 2, "id": "a", "identity": {}}))
    manifest = RunDirectory(StoragePath(str(tmp_path))).read_manifest()
    assert (manifest.resume_signature, manifest.defaults) == ({}, {})
