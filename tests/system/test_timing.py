"""Work is timed here by a clock that only the work moves."""

import pytest

from snugllm.system import timing


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"patience": 4}, [1, 2, 3]),
        ({"patience": 0}, [1]),
        ({"patience": 0, "least": 2}, [1, 2]),
        ({"patience": 100, "most": 4}, [1, 2, 3, 4]),
    ],
)
def test_work_is_repeated_until_its_patience_ends_within_both_bounds(monkeypatch, limits, expected):
    spent = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(spent))
    assert timing.repeated_seconds(lambda: spent.append(len(spent) + 1), **limits) == expected
