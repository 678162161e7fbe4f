"""Retries failed file-system calls, and converts their errors to `UserError`."""

from collections.abc import Callable

import tenacity
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from hgclr_dist.errors import StorageUnavailableError, UserError, redact_credentials

RETRY_TIMEOUT_SECONDS = 120
MAX_BACKOFF_SECONDS = 5

# Calls are retried only on a file system that has responded before, so that a wrong address fails immediately.
_connected_filesystems: set[type] = set()


def call_with_retry[Result](filesystem: AbstractFileSystem, action: Callable[[], Result], description: str) -> Result:
    """Return the result of `action`, retrying it with exponential backoff while a remote file system is unavailable.

    Args:
        filesystem: The file system that `action` uses.
        action: The call.
        description: Completes the error message "Cannot ...".

    Raises:
        StorageUnavailableError: The retries timed out.
        UserError: The call failed for a reason that a retry cannot change.
    """

    def attempt_call() -> Result:
        try:
            return action()
        except UserError:
            raise
        except FileNotFoundError:
            raise UserError(f"Cannot {description}: there is no such file or directory.") from None
        except Exception as error:  # The object stores' clients share no exception type.
            is_permanent = isinstance(filesystem, LocalFileSystem) or isinstance(error, PermissionError)
            error_type = UserError if is_permanent else StorageUnavailableError
            raise error_type(f"Cannot {description}: {redact_credentials(str(error))}") from None

    try:
        result = attempt_call()
    except StorageUnavailableError:
        if type(filesystem) not in _connected_filesystems:
            raise
        # The timeout starts at the first failure, because a large transfer can itself take longer.
        result = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StorageUnavailableError),
            wait=tenacity.wait_random_exponential(0.25, MAX_BACKOFF_SECONDS),
            stop=tenacity.stop_after_delay(RETRY_TIMEOUT_SECONDS),
            reraise=True,
        )(attempt_call)
    _connected_filesystems.add(type(filesystem))
    return result
