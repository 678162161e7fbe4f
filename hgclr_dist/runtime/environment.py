"""Temporary changes to environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
"""Keeps the sockets of torch.distributed on this machine."""


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, and on exit restore the entire environment, including what libraries have changed."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
