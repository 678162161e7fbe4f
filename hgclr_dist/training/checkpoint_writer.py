"""Writes checkpoints in a background thread while training continues."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from torch import Tensor

from hgclr_dist.artifacts.checkpoint import (
    TensorGroups,
    TrainerState,
    get_checkpoint_directory,
    prune_checkpoints,
    write_checkpoint,
)
from hgclr_dist.artifacts.run_directory import ResumeSignature
from hgclr_dist.errors import NonFiniteError, UserError
from hgclr_dist.storage.path import StoragePath

WEIGHTS_GROUP = "weights"
"""The tensor group of a checkpoint that holds the parameters."""


def validate_finite(tensors: Iterable[Tensor], step: int) -> None:
    """Raise `NonFiniteError` if a tensor contains an infinity or a NaN."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise NonFiniteError("A weight", step)


class AsyncCheckpointWriter:
    """Writes one checkpoint at a time, and retains the two newest."""

    def __init__(
        self, root: StoragePath, resume_signature: ResumeSignature, previous_directory: StoragePath | None
    ) -> None:
        """`previous_directory` is the checkpoint that the run resumed from."""
        self._root = root
        self._resume_signature = resume_signature
        self._previous_directory = previous_directory
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def save(self, state: TrainerState, groups: TensorGroups, before_write: Callable[[], None]) -> None:
        """Wait for the previous write, and start the next.

        Args:
            state: The state to resume from.
            groups: Host tensors, which the writer takes ownership of.
            before_write: Called in the thread, to store the files that must be at least as new as the checkpoint.
        """
        self.wait()
        self._pending_write = self._executor.submit(self._write, state, groups, before_write)

    def raise_if_failed(self) -> None:
        """Raise the error of a finished write, without blocking."""
        if self._pending_write and self._pending_write.done():
            self.wait()

    def wait(self) -> None:
        """Block until the pending write has finished, and raise its error."""
        pending_write = self._pending_write
        self._pending_write = None
        if pending_write:
            pending_write.result()

    def _write(self, state: TrainerState, groups: TensorGroups, before_write: Callable[[], None]) -> None:
        validate_finite((tensor for tensors in groups.values() for tensor in tensors.values()), state.step)
        before_write()
        directory = get_checkpoint_directory(self._root, state.step)
        try:
            write_checkpoint(directory, state, self._resume_signature, groups)
        except UserError as error:
            with suppress(UserError):
                directory.remove()
            raise type(error)(f"{error}. Once that is fixed, the same command resumes the run.") from None
        prune_checkpoints(self._root, retained=[directory, self._previous_directory])
        self._previous_directory = directory
