"""Two Ray nodes with separate network, process and /tmp namespaces, and no route out. They share only an S3 server."""

import json
import os
import re
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import ROOT, read_commands
from tests.support.processes import wait_until
from tests.support.s3 import CREDENTIALS

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(os.geteuid() != 0, reason="Network namespaces need root.")]

HEAD_IP = "10.99.0.1"
WORKER_IP = "10.99.0.2"
DASHBOARD = "--address http://127.0.0.1:8265"
ENVIRONMENT = CREDENTIALS | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "AWS_ENDPOINT_URL": f"http://{HEAD_IP}:9000",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "veth0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# The checkout and its virtual environment stay visible, even if they are under /tmp.
MOUNT_PRIVATE_TMP = (
    f"cd {shlex.quote(str(ROOT))} && mount -t tmpfs none /tmp && "
    'mkdir -p "$PWD" && mount --no-canonicalize --rbind . "$PWD" && cd /'
)
# This file keeps Ray from querying the cloud metadata addresses.
CREATE_HOME = "export HOME=$(mktemp -d) && echo 'provider: {type: local}' > $HOME/ray_bootstrap_config.yaml"


class NetworkNamespace:
    def __init__(self):
        self.owner = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        wait_until(lambda: Path(f"/proc/{self.owner.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        self.nsenter_prefix = ["nsenter", "--net", "--target", str(self.owner.pid)]
        self.processes = [self.owner]

    def run_command(self, command_line, expected_status=0, **variables):
        command = [*self.nsenter_prefix, "sh", "-c", command_line]
        process = subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=400)
        assert expected_status in (None, process.returncode), process.stdout + process.stderr
        return process

    def run_python(self, code):
        return self.run_command(f"python -c {shlex.quote(code)}")

    def start_service(self, command_line):
        """Return a process whose death ends all its descendants, as the loss of a machine would."""
        unshare_prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        script = f"{MOUNT_PRIVATE_TMP} && {CREATE_HOME} && {command_line}"
        command = [*self.nsenter_prefix, *unshare_prefix, "sh", "-c", script]
        process = subprocess.Popen(command, env=ENVIRONMENT, cwd="/", stdout=subprocess.DEVNULL)
        self.processes.append(process)
        return process

    def start_ray_node(self, ip_address, flags):
        resources = f"--num-cpus 1 --object-store-memory {2**27}"
        return self.start_service(f"ray start {flags} --node-ip-address {ip_address} {resources} --block")


class TwoNodeCluster:
    def __init__(self, head, worker):
        self.head = head
        self.worker = worker
        head.run_command(f"ip link add veth0 type veth peer name veth0 netns {worker.owner.pid}")
        for namespace, ip_address in ((head, HEAD_IP), (worker, WORKER_IP)):
            namespace.run_command(f"ip addr add {ip_address}/24 dev veth0 && ip link set veth0 up && ip link set lo up")
        head.start_service(f"moto_server -H {HEAD_IP} -p 9000 2>/dev/null")
        head.start_ray_node(HEAD_IP, "--head --port 6379")
        wait_until(lambda: head.run_command(f"ray job list {DASHBOARD}", expected_status=None).returncode == 0)
        self.start_worker_node()

    def start_worker_node(self):
        self.worker_node = self.worker.start_ray_node(WORKER_IP, f"--address {HEAD_IP}:6379")

    def run_job_command(self, verb, job_id):
        return self.head.run_command(f"ray job {verb} {DASHBOARD} {job_id}").stdout

    def wait_for_resume(self, job_id, world_size):
        pattern = rf"Resuming from step \S+ on {world_size} CPU.*\nstep"
        wait_until(lambda: re.search(pattern, self.run_job_command("logs", job_id)), 300)


@pytest.fixture(scope="module")
def cluster(source, encoders):
    head = NetworkNamespace()
    worker = NetworkNamespace()
    try:
        two_node_cluster = TwoNodeCluster(head, worker)
        head.run_python(
            "import fsspec; s3 = fsspec.filesystem('s3'); s3.mkdir('team'); "
            f"s3.put('{source}', 'team/source', recursive=True); "
            f"s3.put('{encoders['bert']}', 'team/encoder', recursive=True)"
        )
        yield two_node_cluster
    finally:
        for process in head.processes + worker.processes:
            process.kill()


def format_train_command(output_url, extra_flags=""):
    flags = "--model.encoder s3://team/encoder --train.learning-rate 3e-3 --train.batch-size 16 --cluster.workers 2"
    return f"train --data s3://team/source --out {output_url} {flags} {extra_flags}"


def test_submit_two_nodes_trains_model_that_loads_from_s3(cluster):
    command = format_train_command("s3://team/first", "--train.max-epochs 12")
    process = cluster.head.run_command(f"hgclr submit {DASHBOARD} -- {command}")
    assert "Training on 2 CPU workers" in process.stderr
    assert "succeeded" in cluster.run_job_command("status", process.stdout.strip())
    scores = json.loads(cluster.worker.run_command("hgclr evaluate s3://team/first s3://team/source --json").stdout)
    assert scores["micro_f1"] > 0.9


def test_submit_documented_command_succeeds(cluster):
    cluster.head.run_command("hgclr prepare s3://team/source --out s3://team/dataset --model.encoder s3://team/encoder")
    [command] = read_commands("docs/clusters.md")
    short_run_flags = "--model.encoder s3://team/encoder --model.max-tokens 32 --train.max-steps 2"
    assert "step 2" in cluster.head.run_command(f"hgclr {shlex.join(command)} {short_run_flags}").stderr


def test_ray_job_path_missing_on_one_node_is_rejected(cluster):
    command = format_train_command("/tmp/head-only")
    process = cluster.head.run_command(f"ray job submit {DASHBOARD} -- hgclr {command}", expected_status=1)
    assert f"The node {WORKER_IP} cannot access /tmp/head-only" in process.stdout
    assert "Training on" not in process.stdout


def test_submit_failed_job_or_wrong_token_exits_with_status_2(cluster):
    command = format_train_command("s3://team/gpu", "--cluster.device cuda --cluster.wait-seconds 2")
    command_line = f"hgclr submit {DASHBOARD} -- {command}"
    assert "no capacity for 2 workers" in cluster.head.run_command(command_line, expected_status=2).stderr
    stderr = cluster.head.run_command(command_line, expected_status=2, RAY_AUTH_TOKEN="wrong").stderr
    assert "RAY_AUTH_TOKEN" in stderr
    assert len(stderr.splitlines()) == 1


def test_elastic_run_node_lost_and_restored_logs_each_step_once(cluster):
    flags = "--cluster.min-workers 1 --train.max-epochs 9999 --train.patience 9999 --train.eval-every 50"
    command = format_train_command("s3://team/elastic", flags)
    job_id = cluster.head.run_command(f"hgclr submit {DASHBOARD} --detach -- {command}").stdout.strip()
    wait_until(lambda: "step 100" in cluster.run_job_command("logs", job_id))
    cluster.worker_node.kill()
    cluster.wait_for_resume(job_id, world_size=1)
    cluster.start_worker_node()
    cluster.wait_for_resume(job_id, world_size=2)
    cluster.run_job_command("stop", job_id)
    assert "stopped" in cluster.run_job_command("status", job_id)
    code = "import fsspec; print(fsspec.open('s3://team/elastic/metrics.jsonl', 'r').open().read())"
    records = map(json.loads, cluster.head.run_python(code).stdout.strip().splitlines())
    steps = [record["step"] for record in records if "loss" in record]
    assert steps == list(range(1, len(steps) + 1))
