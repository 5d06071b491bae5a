"""This plugin orders the tests, shares them among workers, and marks the fast ones.

Tests on Kubernetes mostly wait, and the long ones mostly compute, so both start at once. The short
tests come last, and keep every core busy until the end. It takes xdist's `--dist loadgroup`.
"""

import gc
import itertools

import pytest

_SHARED_CONTROL_PLANES = 3
"""Each worker that runs a test on Kubernetes starts a control plane, so only this many do."""
_COLLECT_EVERY = 50_000
_COSTLY_MARKS = {"slow", "long", "frameworks", "gpu"}
_COSTLY_FIXTURES = {
    "programs",  # Kubernetes
    "chromium",
    "postgres",
    "nvml_library",  # A C compiler, and waits for telemetry
    "installed",  # The wheel
    "reader",  # The manual's commands
    "load",  # The fault tests
}
_COSTLY_PARAMETERS = ("postgresql", "dra", "alpha_dra")
"""A test with one of these asks for a costly fixture only as it runs."""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking what is imported, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(_COLLECT_EVERY)
        gc.enable()


# It runs first, since xdist and `-m` read the marks in the same hook.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Give one worker the tests that share something costly, and put the tests in order."""
    planes = itertools.cycle(range(_SHARED_CONTROL_PLANES))
    for test in items:
        if "plane" in test.fixturenames:
            test.add_marker(pytest.mark.xdist_group(f"plane-{next(planes)}"))
        elif "alpha_plane" in test.fixturenames:
            test.add_marker(pytest.mark.xdist_group("alpha-plane"))
        elif "venus_on" in test.fixturenames:
            test.add_marker(pytest.mark.xdist_group("venus"))
        elif test.get_closest_marker("gpu"):
            test.add_marker(pytest.mark.xdist_group("gpu"))  # Each needs the cards to itself.
        elif test.get_closest_marker("frameworks"):
            test.add_marker(pytest.mark.xdist_group("frameworks"))
        if _is_fast(test):
            test.add_marker(pytest.mark.fast)
    if config.getoption("loadgroup", default=False):
        items.sort(key=_rank)


def _is_fast(test):
    marks = {mark.name for mark in test.iter_markers()}
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    return (
        marks.isdisjoint(_COSTLY_MARKS)
        and _COSTLY_FIXTURES.isdisjoint(test.fixturenames)
        and not any(each in _COSTLY_PARAMETERS for each in parameters)
    )


def _rank(test):
    if test.get_closest_marker("xdist_group"):
        return 0
    if test.get_closest_marker("long"):
        return 1
    if not _is_fast(test):
        return 2
    if "machine" in test.fixturenames:
        return 3
    return 4
