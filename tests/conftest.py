import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.store.postgres import Postgres
from tests.support import lacking
from tests.webhook_sink import WebhookSink


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def slack():
    with WebhookSink() as sink:
        yield sink


@pytest.fixture
def page():
    """It fails the test on any script error, and on any request that leaves this machine."""
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or lacking("Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        with contextlib.closing(browser):
            page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
            page.set_default_timeout(120_000)
            page.on("pageerror", faults.append)
            page.on("dialog", faults.append)
            page.on(
                "console", lambda said: "Content Security" in said.text and faults.append(said.text)
            )
            own = ("http://127.0.0.1:", "file:", "data:")
            page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
            yield page
    assert not faults
