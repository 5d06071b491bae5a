"""These fixtures give a test files, a browser, a database, a webhook and time before midnight."""

import contextlib
import os
import shutil
import time

import pytest

from tests.support import lacking
from tests.webhook_sink import WebhookSink

_ON_THIS_MACHINE = ("http://127.0.0.1:", "file:", "data:")
_DAY = 86400
_TIME_FOR_A_TEST = 120

# Some fixtures import late, since every worker loads this module and few need their libraries.


@pytest.fixture
def file(tmp_path):
    """Return a function that writes a file and returns its name."""

    def write(content, name="history"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def dump(tmp_path, monkeypatch):
    """Return an empty dump of a cluster, on a machine with no server and no kubeconfig."""
    from tests.audit.dumps import Dump

    monkeypatch.setenv("GIVEWAY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    return Dump(tmp_path)


@pytest.fixture
def within_one_day():
    """Wait for midnight in UTC if it is near, since a day's or a month's totals then restart."""
    left = -time.time() % _DAY
    if left < _TIME_FOR_A_TEST:
        time.sleep(left + 1)


@pytest.fixture(scope="session")
def postgres():
    from tests.store.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture
def slack():
    with WebhookSink() as sink:
        yield sink


@pytest.fixture
def chromium():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or lacking("Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        with contextlib.closing(browser):
            yield browser


@pytest.fixture
def page(chromium):
    """Return a page that fails the test on a script error, or a request to another machine."""
    faults = []

    def check_message(message):
        if "Content Security" in message.text:
            faults.append(message.text)

    def check_request(request):
        if not request.url.startswith(_ON_THIS_MACHINE):
            faults.append(request.url)

    page = chromium.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(120_000)
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", check_message)
    page.on("request", check_request)
    yield page
    page.close()
    assert not faults
