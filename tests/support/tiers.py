"""This plugin marks the tests that `make test-fast` leaves out, besides those marked `hub`.

A new Python process takes seconds to import torch, so no test that starts one is fast. Nor is one in `SLOW`.
"""

import inspect
import subprocess
from functools import cache
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

# Each is a part of a test's id.
SLOW = (
    # These compile whole models' kernels.
    "test_a_library_that_fails_to_build_is_found_by_the_planner",
    "test_architectures.py",
    "test_launches.py",
    "test_other_machines.py",
    "test_steps_shrink_before_the_context_does",
    "test_the_pool_gets_the_rest_of_the_gpu",
    # Snug starts processes in these.
    "test_ranks_lifecycle.py",
    # These take five seconds of CPU time or more, and quicker tests reach the same code.
    "test_a_large_format_is_refused_by_its_limit_or_served_in_little_memory",
    "test_any_step_is_within_the_traced_launches_and_peak",
    "test_bench.py",
    "test_each_fix_that_is_named_works",
    "test_markers.py",
    "test_each_tool_choice_allows_what_it_should",
    "test_plan_cases.py",
    "test_strict_tools_leave_a",
    "test_too_many_snapshots_are_named",
)


def pytest_itemcollected(item):
    fixtures = [each.func for definitions in item._fixtureinfo.name2fixturedefs.values() for each in definitions]
    needs_processes = any(starts_processes(function) for function in [item.function, *fixtures])
    if needs_processes or any(part in item.nodeid for part in SLOW):
        item.add_marker(pytest.mark.slow)


@cache
def starts_processes(function):
    """Return whether the function uses `subprocess`, itself or through helpers of the tests."""
    seen = set()
    waiting = [function]
    while waiting:
        used = inspect.unwrap(waiting.pop())
        if used is subprocess:
            return True
        if inspect.isfunction(used) and used not in seen and Path(used.__code__.co_filename).is_relative_to(TESTS):
            seen.add(used)
            waiting += [used.__globals__.get(name) for name in _names_in(used.__code__)]
    return False


def _names_in(code):
    """Yield the names that the code looks up, and those of the functions that are nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_in(constant)
