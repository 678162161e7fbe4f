import os
from contextlib import suppress

from hgclr_dist.runtime.environment import override_environment


def test_override_environment_after_error_restores_every_variable(monkeypatch):
    monkeypatch.setenv("TEST_OVERRIDDEN", "old")
    monkeypatch.setenv("TEST_DELETED", "old")
    original = dict(os.environ)
    with suppress(RuntimeError), override_environment({"TEST_OVERRIDDEN": "new", "TEST_ADDED": "new"}):
        assert os.environ["TEST_OVERRIDDEN"] == os.environ["TEST_ADDED"] == "new"
        os.environ["TEST_SET_BY_LIBRARY"] = "new"
        del os.environ["TEST_DELETED"]
        raise RuntimeError
    assert dict(os.environ) == original
