"""Connects to a Ray cluster, or starts a private one that listens on loopback and contacts no other host."""

import logging
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hgclr_dist.config.schema import ClusterConfig
from hgclr_dist.errors import UserError, get_first_line
from hgclr_dist.runtime.environment import LOOPBACK_ENVIRONMENT, override_environment

PRIVATE_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the node's address 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # One token for the process, because Ray reads it only once.
    "RAY_worker_niceness": "0",
}
PRIVATE_OBJECT_STORE_BYTES = 2**27  # Only events and blocks of documents pass through the object store.


@contextmanager
def connect_to_ray(cluster: ClusterConfig) -> Iterator[None]:
    """Connect to `cluster.address`, or to a private Ray if it is None or `local`. An existing connection is reused.

    Ray reads its environment variables when it is imported, so import it only inside this context.

    Raises:
        UserError: The cluster is unreachable.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
    elif cluster.address and cluster.address != "local":
        with _connect_to_cluster(cluster.address):
            yield
    else:
        with _start_private_ray(cluster.workers or 1):
            yield


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(f"Cannot reach Ray at {address}: {get_first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _start_private_ray(worker_count: int) -> Iterator[None]:
    worker_environment = {"HOME": str(Path.home()), **LOOPBACK_ENVIRONMENT}
    with tempfile.TemporaryDirectory(prefix="hgclr-") as temporary_home, override_environment(PRIVATE_RAY_ENVIRONMENT):
        if constants := sys.modules.get("ray._private.ray_constants"):  # Ray has already read the environment.
            constants.ENABLE_RAY_CLUSTER = False  # type: ignore[attr-defined]
        import ray

        # Without this file in its home directory, Ray queries the cloud providers' metadata addresses, even with usage
        # statistics disabled.
        Path(temporary_home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        try:
            with override_environment({"HOME": temporary_home}):
                ray.init(
                    address="local",
                    num_cpus=max(torch.get_num_threads(), worker_count),
                    object_store_memory=PRIVATE_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    runtime_env={"env_vars": worker_environment},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            yield
        finally:
            ray.shutdown(wait_for_processes=True)
