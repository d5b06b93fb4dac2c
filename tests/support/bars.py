"""This records a module's progress bars, and draws none."""

from contextlib import contextmanager


def record_bars(monkeypatch, module):
    """Return a list that gets each bar's total, and the amounts by which it advances."""
    bars = []

    @contextmanager
    def progress_bar(_, total):
        bars.append((total, amounts := []))
        yield amounts.append

    monkeypatch.setattr(f"{module}.progress_bar", progress_bar)
    return bars
