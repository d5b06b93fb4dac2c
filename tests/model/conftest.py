import pytest

from snugllm.model.experts import mover, popularity


@pytest.fixture
def restless(monkeypatch):
    """Experts move every few steps, whatever the gain."""
    monkeypatch.setattr(mover, "PERIOD", 3)
    monkeypatch.setattr(popularity, "_CONFIDENCE", -100)
    monkeypatch.setattr(popularity, "_MOST_EFFORT", 100)
