import logging
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from hgclr_dist import Classifier, UserError, evaluate, train
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.reporting.console import ProgressDisplay
from hgclr_dist.storage import lock
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.events import StepCompleted
from tests.support.s3 import CREDENTIALS, FaultInjectingProxy

TRUNCATION_COUNT = 6  # More than the S3 client's own retries.


@pytest.fixture(scope="module")
def proxy():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with FaultInjectingProxy(server.get_host_and_port()) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in (CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}"}).items():
            patch.setenv(name, value)
        yield proxy
        proxy.shutdown()
    server.stop()


@pytest.fixture
def bucket(proxy):
    name = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(name)
    return StoragePath(f"s3://{name}")


def upload_directory(local_directory, destination):
    for file in Path(local_directory).iterdir():
        (destination / file.name).upload(file)
    return destination.url


@pytest.mark.parametrize("outage_seconds", [1, pytest.param(30, marks=pytest.mark.cluster)])
def test_run_in_s3_with_outage_and_truncated_downloads_equals_local_run(
    config, source, proxy, bucket, monkeypatch, outage_seconds
):
    config = config.with_overrides(train={"max_steps": 30, "eval_every": 10, "decay": False})
    expected = train(config)
    remote_config = config.with_overrides(
        data=upload_directory(source, bucket / "source"),
        out=(bucket / "run").url,
        model={"encoder": upload_directory(config.model.encoder, bucket / "encoder")},
    )
    train(remote_config.with_overrides(train={"max_steps": 10}))
    outage_timer = threading.Timer(outage_seconds, setattr, (proxy, "is_down", False))

    def start_outage(_display, event):
        if isinstance(event, StepCompleted) and event.record["step"] == 15:
            proxy.is_down = True
            outage_timer.start()

    monkeypatch.setattr(ProgressDisplay, "show_event", start_outage)
    proxy.truncated_file = b"train-000000.tar"
    proxy.truncation_count = TRUNCATION_COUNT
    actual = train(remote_config)
    assert outage_timer.finished.is_set()
    assert not proxy.truncation_count
    expected_weights = Path(expected.model, "model.safetensors").read_bytes()
    assert (bucket / "run/model/model.safetensors").read_bytes() == expected_weights
    assert evaluate(Classifier.load(actual.model), remote_config.data, "dev") == expected.scores
    assert (bucket / "run/metrics.jsonl").read_bytes().count(b'"loss"') == 30
    assert len((bucket / "run/checkpoints").list_directory()) == 2


def test_open_after_connection_failure_continues_at_same_offset(proxy, bucket, monkeypatch):
    lines = [f"line {index}\n".encode() for index in range(30_000)]
    (bucket / "long.txt").write_atomically(b"".join(lines))
    monkeypatch.setattr(fsspec.filesystem("s3", use_listings_cache=False), "default_block_size", 50_000)
    with (bucket / "long.txt").open() as file:
        first_line = next(file)
        proxy.truncated_file = b"long.txt"
        proxy.truncation_count = TRUNCATION_COUNT
        assert [first_line, *file] == lines
    assert not proxy.truncation_count


def test_lock_in_s3_rejects_second_writer(bucket, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    with lock.LeaseLock(bucket), pytest.raises(UserError, match="Another run"), lock.LeaseLock(bucket):
        pass
    assert not bucket.list_directory()


def test_download_model_from_s3_downloads_each_version_once(bucket):
    (bucket / "config.json").write_atomically(b"{}")
    directory = download_model(bucket.url)
    assert download_model(bucket.url) == directory
    (bucket / "config.json").write_atomically(b"[]")
    assert (download_model(bucket.url) / "config.json").read_bytes() == b"[]"


def test_train_with_missing_bucket_names_it(proxy, config):
    with pytest.raises(UserError, match="s3://absent/run"):
        train(config.with_overrides(out="s3://absent/run"))
