"""The dashboard at 8,000 GPUs, beside 192. Run: python -m benchmarks.dashboard"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from playwright.sync_api import sync_playwright

REDRAW = """() => {
    const began = performance.now();
    dispatchEvent(new Event("resize"));
    document.getElementById("map").getContext("2d").getImageData(0, 0, 1, 1);
    return performance.now() - began;
}"""
FETCH = """async () => {
    await new Promise((wake) => setTimeout(wake, 2500));
    const began = performance.now();
    await (await fetch("scene.json")).json();
    return performance.now() - began;
}"""


def measure(browser, nodes, folder):
    command = [sys.executable, "-m", "tests.web.invented", str(nodes), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page, link = browser.new_page(), server.stdout.readline()
            began = time.monotonic()
            page.goto(link)
            page.locator("#legend span").first.wait_for()
            first = (time.monotonic() - began) * 1000
            redraw = statistics.median(page.evaluate(REDRAW) for _ in range(9))
            # With the page's own polling stopped, each answer is made anew.
            page.goto(link.partition("?")[0] + "base.css")
            fetch = statistics.median(page.evaluate(FETCH) for _ in range(5))
        finally:
            server.kill()
    times = f"first map {first:.0f}, refresh {fetch:.0f}, redraw {redraw:.0f}"
    print(f"{nodes * 8:5} GPUs, in ms: {times}")


with sync_playwright() as playwright:
    chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for size in (24, 1000):
        with tempfile.TemporaryDirectory() as scratch:
            measure(chromium, size, scratch)
