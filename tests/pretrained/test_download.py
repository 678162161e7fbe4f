import hashlib
import json
import threading
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from hgclr_dist import UserError
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.storage.path import StoragePath

COMMIT_HASH = "0" * 40
MODEL_FILES = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"tokenizer"}
REPOSITORY_FILES = MODEL_FILES | {"pytorch_model.bin": b"pickle", "modeling.py": b"code"}


class HubHandler(BaseHTTPRequestHandler):
    """Serves `REPOSITORY_FILES` as a Hugging Face repository, except for the server's `unavailable_file`."""

    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        self.wfile.write(self._send_headers())

    def log_message(self, *_):
        self.server.request_count += 1

    def _send_headers(self):
        file_name = self.path.rpartition("/")[2]
        if "/resolve/" in self.path:
            content = REPOSITORY_FILES[file_name]
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(file), "oid": hashlib.sha1(file).hexdigest()}
                for name, file in REPOSITORY_FILES.items()
            ]
            content = json.dumps(entries).encode()
        else:
            content = json.dumps({"id": "owner/encoder", "sha": COMMIT_HASH}).encode()
        self.send_response(HTTPStatus.FORBIDDEN if file_name == self.server.unavailable_file else HTTPStatus.OK)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT_HASH)
        self.end_headers()
        return content


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, with an empty cache. Files are downloaded one at a time, in the order of the listing."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.unavailable_file = None
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        assert huggingface_hub.hf_hub_url("owner/encoder", "config.json", endpoint=endpoint).startswith(endpoint)
        download = partial(huggingface_hub.snapshot_download, endpoint=endpoint, token=False, max_workers=1)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        yield server
        server.shutdown()


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_download_model_after_interruption_completes_snapshot(hub):
    hub.unavailable_file = "tokenizer.json"
    with pytest.raises(UserError, match="'owner/encoder' is not a local directory, and the download failed"):
        download_model("owner/encoder")
    assert isinstance(huggingface_hub.try_to_load_from_cache("owner/encoder", "model.safetensors"), str)
    hub.unavailable_file = None
    assert read_files(download_model("owner/encoder")) == MODEL_FILES


def test_download_model_with_timeout_beyond_socket_limit_succeeds(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    assert (download_model("owner/encoder") / "model.safetensors").is_file()


def test_download_model_with_complete_cache_sends_no_request(hub):
    directory = download_model("owner/encoder")
    hub.request_count = 0
    assert download_model("owner/encoder") == directory
    assert hub.request_count == 0


def test_download_model_from_url_downloads_model_files_once(monkeypatch):
    remote_directory = StoragePath("memory://remote-encoder")
    for name, content in REPOSITORY_FILES.items():
        (remote_directory / name).write_atomically(content)
    downloaded_names = []
    original_download = StoragePath.download

    def record_and_download(file, destination):
        downloaded_names.append(file.name)
        original_download(file, destination)

    monkeypatch.setattr(StoragePath, "download", record_and_download)
    download_model(remote_directory.url)
    assert read_files(download_model(remote_directory.url)) == MODEL_FILES
    assert downloaded_names == list(MODEL_FILES)
