"""Sets up benchmark variants in parallel processes, and then lets them measure one at a time."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from benchmarks import harness
from benchmarks.harness import Row
from hgclr_dist.errors import describe_error

Variant = Callable[[], list[Row]]
"""Runs in its own process. Everything before its call of `harness.wait_for_turn` is its setup."""

READY = "ready"

PRELOADED_MODULES = [
    "torch._dynamo",
    "transformers.models.bert.modeling_bert",
    "transformers.pipelines",
    "transformers.trainer",
]
"""The fork server imports these once for all variants.

A child cannot use CUDA if the server has called the driver, even to count devices. That excludes DeepSpeed, and every
module that imports `harness`.
"""


def _run_variant(name: str, variant: Variant, connection: Connection) -> None:
    os.setpgrp()  # The scheduler kills this process together with its children.

    def request_turn() -> None:
        connection.send(READY)
        connection.recv()

    harness.turn_hooks.append(request_turn)
    try:
        rows = [{"name": name} | row for row in variant()]
    except Exception as error:
        traceback.print_exc()
        rows = [{"name": name, "error": describe_error(error)}]
    connection.send(rows)


class _Job:
    def __init__(self, name: str, variant: Variant, context: Any) -> None:
        self.name = name
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_run_variant, args=(name, variant, child_connection))
        self.process.start()
        child_connection.close()

    def receive_rows(self, timeout_seconds: float) -> list[Row]:
        """Return the job's rows and kill it, or return no rows if it is waiting for its turn."""
        try:
            if self.connection.poll(timeout_seconds):
                message = self.connection.recv()
            else:
                message = [{"name": self.name, "error": "timed out"}]
        except (EOFError, ConnectionResetError):
            message = [{"name": self.name, "error": "the process ended without a result"}]
        if message == READY:
            return []
        self.kill()
        return message

    def kill(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()


def run_variants(variants: dict[str, Variant], setup_timeout: float, turn_timeout: float) -> Iterator[Row]:
    """Yield rows as they finish. A variant that fails or exceeds a timeout, in seconds, yields a row with `error`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    jobs = [_Job(name, variant, context) for name, variant in variants.items()]
    try:
        deadline = time.monotonic() + setup_timeout
        pending = {job.connection: job for job in jobs}
        while pending:
            # After the deadline no connection is ready, and each pending job times out.
            for connection in wait(list(pending), max(deadline - time.monotonic(), 0)) or list(pending):
                yield from pending.pop(connection).receive_rows(0)
        for job in jobs:
            if not job.connection.closed:
                with suppress(BrokenPipeError):
                    job.connection.send(None)
                yield from job.receive_rows(turn_timeout)
    finally:
        for job in jobs:
            job.kill()
