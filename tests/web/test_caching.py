"""An answer is kept for longer the more work it took, and waiting is no work."""

import asyncio
import gzip
import json
import re
from types import SimpleNamespace

import pytest

from giveway._web import dashboard
from giveway._web.pages import ASSETS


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
        return float(asyncio.run(cached.respond(SimpleNamespace(headers={}))).body)

    assert [built_at(now) for now in (0, kept_for - 0.1, kept_for)] == [0, 0, kept_for]


def test_an_answer_is_sent_only_if_it_has_changed_and_compressed_only_if_that_is_asked_for():
    names = ["job"] * 1000

    async def build():
        return names

    cached = dashboard._CachedJson(build, ttl=0)

    def answer(headers):
        cached._stale_at = 0
        return asyncio.run(cached.respond(SimpleNamespace(headers=headers)))

    plain, compressed = answer({}), answer({"Accept-Encoding": "br, gzip"})
    assert json.loads(plain.body) == json.loads(gzip.decompress(compressed.body)) == names
    assert compressed.headers["Content-Encoding"] == "gzip"
    known = {"If-None-Match": plain.headers["ETag"]}
    assert (answer(known).status, answer(known).body) == (304, None)
    names.append("another")
    assert json.loads(answer(known).body) == names


def test_the_page_preloads_just_what_the_overview_imports():
    def with_imports(path):
        names = re.findall(r'^import .* from "(.*)";', path.read_text(), re.MULTILINE)
        return {path}.union(*(with_imports((path.parent / name).resolve()) for name in names))

    named = re.findall(r'"module(?:preload)?" \w+="(.*?)"', (ASSETS / "dashboard.html").read_text())

    needed = with_imports(ASSETS / "dashboard.js") | with_imports(ASSETS / "views/overview.js")
    assert {ASSETS / name for name in named} == needed
