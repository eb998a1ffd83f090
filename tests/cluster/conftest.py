import pytest

from distgp.config import Registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """Methods that a test registers end with it."""
    monkeypatch.setattr(Registry, "ADDED", {})
