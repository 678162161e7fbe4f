import signal

import pytest

from hgclr_dist.commands.signal_handler import SignalHandler
from hgclr_dist.reporting.console import ProgressDisplay
from hgclr_dist.training.events import TrainingStarted


@pytest.fixture
def handler():
    original_handler = signal.getsignal(signal.SIGTERM)
    with SignalHandler(ProgressDisplay(total_steps=10), lock=None) as signal_handler:
        yield signal_handler
    assert signal.getsignal(signal.SIGTERM) == original_handler


def test_signal_before_training_exits_immediately(handler):
    with pytest.raises(SystemExit) as exit_info:
        signal.raise_signal(signal.SIGTERM)
    assert exit_info.value.code == 143


def test_signal_during_training_requests_stop_and_second_exits(handler, capfd):
    handler.emit(TrainingStarted(step=0, world_size=1, device_type="cpu"))
    assert not handler.should_stop()
    signal.raise_signal(signal.SIGTERM)
    assert handler.should_stop()
    assert handler.should_stop()
    assert capfd.readouterr().err.count("Stopping after a checkpoint") == 1
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
