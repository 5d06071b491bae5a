"""An answer is kept for longer the more work it took, and waiting is no work."""

import asyncio
from types import SimpleNamespace

import pytest

from giveway._web import dashboard


@pytest.mark.parametrize(
    ("took", "worked", "kept_for"),
    [(0.01, 0.01, 3), (0.5, 0.5, 25), (5, 0.01, 10), (5, 5, 30)],
    ids=["quick", "costly", "kept waiting", "in a busy process"],
)
def test_how_long_an_answer_is_kept(monkeypatch, took, worked, kept_for):
    clock = SimpleNamespace(now=0, cpu=0)
    clock.monotonic, clock.process_time = lambda: clock.now, lambda: clock.cpu
    monkeypatch.setattr(dashboard, "time", clock)

    async def build():
        began = clock.now
        clock.now += took
        clock.cpu += worked
        return began

    cached = dashboard._CachedJson(build, ttl=3)

    def built_at(now):
        clock.now = now
        return float(asyncio.run(cached.respond(None)).body)

    assert [built_at(now) for now in (0, kept_for - 0.1, kept_for)] == [0, 0, kept_for]
