"""`hgclr submit`: trains as a job on a Ray cluster, through the Jobs API."""

import logging
import sys
import tempfile
import time
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from hgclr_dist.config.schema import Config
from hgclr_dist.errors import UserError, get_first_line, redact_credentials
from hgclr_dist.storage.path import StoragePath

POLL_INTERVAL_SECONDS = 1
JOB_RECIPE_NAME = "job.yaml"
JOB_PACKAGES = ("hgclr_dist", "hgclr_kernels")


def submit_job(config: Config, address: str, *, detach: bool) -> int:
    """Send this package and the explicit settings to a cluster, print the job's id, and follow its log.

    Args:
        config: The training settings.
        address: The URL of the cluster's dashboard.
        detach: Return as soon as the job is submitted.

    Returns:
        The job's exit status, or 0 with `detach`.

    Raises:
        UserError: A path is relative, or the cluster rejects the job.
    """
    _validate_job_paths(config)
    import ray.exceptions
    from ray.job_submission import JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.ERROR)
    try:
        client = JobSubmissionClient(address)  # It reads the token from RAY_AUTH_TOKEN or ~/.ray/auth_token.
        job_id = _upload_job(client, config)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        message = f"Cannot submit to {address}: {get_first_line(error)} Check the address and RAY_AUTH_TOKEN."
        raise UserError(redact_credentials(message)) from None
    print(job_id, flush=True)
    return 0 if detach else _follow_job(client, job_id)


def _validate_job_paths(config: Config) -> None:
    """Reject relative paths, because the job runs in a temporary directory on another machine."""
    urls = [config.data, config.out, config.taxonomy, config.init_from, config.source.skip_to]
    if config.model.encoder and Path(config.model.encoder).exists():  # Otherwise it is a Hugging Face name or a URL.
        urls.append(config.model.encoder)
    for url in urls:
        if url and "://" not in url and not Path(url).is_absolute():
            advice = "Pass a URL, or an absolute path that all nodes share."
            raise UserError(f"A job cannot access the relative path {StoragePath(url)}. {advice}")


def _upload_job(client: Any, config: Config) -> str:
    with tempfile.TemporaryDirectory(prefix="hgclr-") as working_directory:
        # The settings go in a file, because Ray logs the command line and a URL can contain credentials.
        Path(working_directory, JOB_RECIPE_NAME).write_text(yaml.safe_dump(config.get_explicit_settings()))
        runtime_env = {
            "working_dir": working_directory,
            "py_modules": [str(resources.files(package)) for package in JOB_PACKAGES],
            "excludes": ["__pycache__"],
        }
        return client.submit_job(entrypoint=f"python -m hgclr_dist train {JOB_RECIPE_NAME}", runtime_env=runtime_env)


def _follow_job(client: Any, job_id: str) -> int:
    """Copy the job's log to standard error until the job ends, and return its exit status."""
    printed_length = 0
    try:
        while True:
            job = client.get_job_info(job_id)
            log = client.get_job_logs(job_id)
            print(log[printed_length:], end="", file=sys.stderr, flush=True)
            printed_length = len(log)
            if job.status.is_terminal():
                break
            time.sleep(POLL_INTERVAL_SECONDS)
    except (KeyboardInterrupt, OSError):
        advice = f"see `ray job logs {job_id}` and `ray job stop {job_id}`"
        print(f"Stopped following the log. The job continues: {advice}.", file=sys.stderr)
        return 1
    if job.status == "SUCCEEDED":
        return 0
    if not job.driver_exit_code:
        print(f"The job ended as {job.status}: {job.message}", file=sys.stderr)
    return max(job.driver_exit_code or 1, 1)  # The code is negative if a signal killed the driver.
