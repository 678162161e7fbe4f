"""Errors that the command line reports without a traceback, and helpers for their messages."""

import difflib
import re
from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can correct. The message names the cause and the fix."""


class StorageUnavailableError(UserError):
    """A remote file system did not respond, which may be temporary."""


class CorruptFileError(UserError):
    """A stored file differs from what was written."""


class NonFiniteError(UserError):
    """Training diverged. The arguments are the quantity that is not finite, and the step."""

    def __str__(self) -> str:
        quantity, step = self.args
        return (
            f"{quantity} is not finite at step {step}, so training stopped. No checkpoint contains that state. "
            "Train into a new --out with a lower --train.learning-rate and --train.head-learning-rate."
        )


class WorkerOutOfMemoryError(UserError):
    """A worker ran out of memory. The argument is its micro-batch size."""

    def __str__(self) -> str:
        [micro_batch_size] = self.args
        advice = "a smaller encoder"
        if micro_batch_size > 1:
            advice = f"--train.micro-batch-size {micro_batch_size // 2}, which keeps the batch size"
        return f"A worker ran out of memory with a micro-batch of {micro_batch_size} documents. Retry with {advice}."


def redact_credentials(text: str) -> str:
    """Replace the passwords and query strings of the URLs in `text` with asterisks."""
    text = re.sub(r"://[^/\s]*@", "://***@", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]+", r"\1?***", text)


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence with a leading space that suggests the most similar choice, or an empty string."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def describe_error(error: Exception) -> str:
    """Return an exception's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def get_first_line(error: Exception) -> str:
    """Return the first line of an exception's message, or its type if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
