"""This module checks, in Chromium, what every page of ours has to do.

    page.goto(address)
    printed = check_page(page)
    assert printed.count("Allocated but idle") == 2

A page opts out of print with the class `screen-only`. With GIVEWAY_TEST_PICTURES set to a folder,
each check leaves there what it saw: wide, dark, narrow, and the PDF.
"""

import ctypes
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

import pypdfium2

from tests.support import ROOT, lacking

AXE = ROOT / ".venv/axe/node_modules/axe-core/axe.min.js"
PHONE = {"width": 360, "height": 740}
_A4_INSIDE_MARGINS = {"width": 703, "height": 1032}
# A canvas that is redrawn for paper is printed as a group of paths.
_PICTURES = (pypdfium2.raw.FPDF_PAGEOBJ_IMAGE, pypdfium2.raw.FPDF_PAGEOBJ_FORM)
_TAB_STOPS_TRIED = 30
_FAULTS_SHOWN = 8
_TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Printed:
    """This is a page as Chromium prints it by default, which is without backgrounds."""

    def __init__(self, page):
        self.pdf = page.pdf(format="A4")
        sheets = list(pypdfium2.PdfDocument(self.pdf))
        self._text = _squeezed("".join(sheet.get_textpage().get_text_bounded() for sheet in sheets))
        drawn = [each for sheet in sheets for each in sheet.get_objects()]
        self.images = sum(each.type in _PICTURES for each in drawn)
        self.fills = Counter(
            _fill_of(each) for each in drawn if each.type == pypdfium2.raw.FPDF_PAGEOBJ_PATH
        )

    def count(self, text):
        """Return how often a text is on paper, wherever its lines were broken."""
        return self._text.count(_squeezed(text))


def check_page(page, name="page"):
    """Fail unless an open page works in light, in dark, by keyboard, on a phone and on paper.

    Return what it printed. The page is left at its size, and in light.
    """
    if not AXE.exists():
        lacking("axe-core, which 'make axe' installs")
    # Evaluating, unlike adding a script, is allowed whatever the page's security policy.
    page.evaluate(f"{AXE.read_text()};{Path(__file__).with_suffix('.js').read_text()};0")
    size = page.viewport_size
    faults = {}

    _show(page, size, picture=f"{name}-wide")
    faults["in light"] = page.evaluate("checks.axeFaults()")
    faults["when wide"] = page.evaluate("checks.layoutFaults(false)")

    _show(page, size, scheme="dark", picture=f"{name}-dark")
    faults["in dark"] = page.evaluate("checks.axeFaults(['color-contrast', 'link-in-text-block'])")

    _show(page, PHONE, picture=f"{name}-narrow")
    faults["at 360 px"] = [
        *page.evaluate("checks.layoutFaults(false)"),
        *page.evaluate("checks.axeFaults(['scrollable-region-focusable'])"),
    ]

    _show(page, _A4_INSIDE_MARGINS, media="print")
    faults["laid out for paper"] = page.evaluate("checks.layoutFaults(true)")

    _show(page, size)
    page.evaluate("checks.notePrinting()")
    printed = Printed(page)
    if folder := _pictures():
        (folder / f"{name}.pdf").write_bytes(printed.pdf)
    faults["in the PDF"] = list(_missing_from(printed, page.evaluate("checks.printed")))

    faults["by keyboard"] = [*page.evaluate("checks.mouseOnly()"), *_unmarked_tab_stops(page)]

    report = "\n".join(
        f"{where}: {fault}" for where, found in faults.items() for fault in found[:_FAULTS_SHOWN]
    )
    assert not report, report
    return printed


def _pictures():
    folder = os.environ.get("GIVEWAY_TEST_PICTURES")
    return folder and Path(folder)


def _show(page, size, scheme="light", media="null", picture=None):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme, media=media)
    page.evaluate(_TWO_FRAMES)  # Charts redraw after a change of size or colour.
    if picture and (folder := _pictures()):
        page.screenshot(path=folder / f"{picture}.png", full_page=True)


def _unmarked_tab_stops(page):
    for _ in range(_TAB_STOPS_TRIED):
        page.keyboard.press("Tab")
        focus = page.evaluate("checks.focus()")
        if focus is None:
            return
        if not focus["isMarked"]:
            yield f"{focus['name']} does not show that it has the focus"


def _missing_from(printed, expected):
    words = Counter(_squeezed(word) for text in expected["texts"] for word in text.split())
    for word, times in words.items():
        if printed.count(word) < times:
            yield f"'{word}' is there {printed.count(word)} times, not {times}"
    for colour, times in Counter(expected["bars"]).items():
        if colour.startswith("rgb(") and printed.fills[colour] < times:
            yield f"{printed.fills[colour]} of {times} bars of {colour} are there"
    if printed.images < expected["canvases"]:
        yield f"{printed.images} of {expected['canvases']} canvases are there"


def _squeezed(text):
    """Drop what differs on paper: spaces, ligatures, and hyphens, which PDFium may replace."""
    return re.sub(r"[\s\x02\ufffe-]", "", unicodedata.normalize("NFKC", text)).casefold()


def _fill_of(path):
    red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
    pypdfium2.raw.FPDFPageObj_GetFillColor(path, red, green, blue, alpha)
    return f"rgb({red.value}, {green.value}, {blue.value})"
