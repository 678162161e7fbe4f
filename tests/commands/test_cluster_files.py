"""The files in cluster/ match Ray's schema and this release's command line."""

import json
import shlex
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import jsonschema
import yaml

from hgclr_dist.cli import app

ROOT = Path(__file__).parents[2]


def parse_train_command(arguments):
    _, bound_arguments, _ = app.parse_args(arguments, exit_on_error=False)
    return bound_arguments.kwargs["options"]


def test_aws_launcher_file_matches_ray_schema():
    schema = json.loads(distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    validator = jsonschema.validators.validator_for(schema)(schema)
    assert list(validator.iter_errors(yaml.safe_load((ROOT / "cluster/aws.yaml").read_text()))) == []


def test_kuberay_job_worker_count_equals_gpu_count():
    job = yaml.safe_load((ROOT / "cluster/rayjob.yaml").read_text())["spec"]
    config = parse_train_command(shlex.split(job["entrypoint"])[1:])
    config.validate_for_training()
    [worker_group] = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus_per_pod = int(worker_group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert config.cluster.workers == worker_group["replicas"] * gpus_per_pod
    assert f"ray=={job['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_slurm_script_with_stub_programs_runs_valid_command(tmp_path):
    for name, body in {"srun": "", "ray": "", "python": "echo token", "hgclr": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "3",
        "SLURM_GPUS_PER_NODE": "h100:4",
        "PATH": f"{tmp_path}:/usr/bin:/bin",
    }
    command = ["bash", ROOT / "cluster/train.sbatch", "--data", "a", "--out", "b"]
    cluster = parse_train_command(subprocess.check_output(command, env=environment, text=True).split()).cluster
    assert cluster.workers == 12
    assert cluster.address.endswith(":20007")
