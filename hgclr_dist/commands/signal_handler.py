"""The driver's event sink, which turns SIGINT and SIGTERM into a request for a checkpoint."""

import signal
import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any, NoReturn, Self

from hgclr_dist.reporting.console import ProgressDisplay
from hgclr_dist.storage.lock import LeaseLock
from hgclr_dist.training.events import Event, Notice, TrainingStarted

HANDLED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SignalHandler:
    """Displays the workers' events, and tells the workers when to stop.

    While the workers train, the first signal requests a checkpoint and a second one exits immediately. At any other
    time there is nothing to save, so the first signal exits.
    """

    def __init__(self, display: ProgressDisplay, lock: LeaseLock | None) -> None:
        self.is_training = False
        self.received_signal: int | None = None
        self._display = display
        self._lock = lock
        self._has_announced_stop = False
        self._original_handlers = {number: signal.getsignal(number) for number in HANDLED_SIGNALS}

    def __enter__(self) -> Self:
        self.install_handlers()
        return self

    def __exit__(self, *_: object) -> None:
        _set_handlers(self._original_handlers)
        self._display.close()

    def install_handlers(self) -> None:
        """Handle the signals, also after a library has installed handlers of its own."""
        _set_handlers(dict.fromkeys(HANDLED_SIGNALS, self._handle_signal))

    def emit(self, event: Event) -> None:
        """Display an event."""
        if isinstance(event, TrainingStarted):
            self.is_training = True
        self._display.show_event(event)

    def should_stop(self) -> bool:
        """Return whether a signal has arrived. Raise `UserError` if another process has taken the run's lock."""
        if self._lock:
            self._lock.validate_held()
        if self.received_signal and not self._has_announced_stop:
            self._has_announced_stop = True
            self.emit(Notice("Stopping after a checkpoint. The same command resumes the run."))
        return self.received_signal is not None

    def raise_interrupt(self) -> NoReturn:
        """Raise the exception that ends the process with the received signal's exit status."""
        if self.received_signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        is_repeated = self.received_signal is not None
        self.received_signal = signal_number
        if is_repeated or not self.is_training:
            self.raise_interrupt()


def _set_handlers(handlers: Mapping[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():  # Python allows no other thread to set a handler.
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
