"""The checks of a page do find what they are for."""

import pytest

from tests.web.checks import check_page

PAGE = """<!doctype html><html lang="en"><title>Test</title><main><h1>Test</h1>
<style>@media (prefers-color-scheme: dark) { #dim { color: #eee } }</style>
<img><p id="dim">Dim</p>
<p style="width: 10vw; overflow: hidden; white-space: nowrap">$59,276,000</p>
<p style="width: 30px; overflow-wrap: anywhere">experiment</p>
<details><summary style="outline: none">More</summary>Folded</details>
<p class="bar"><i style="display: block; height: 9px; background: rgb(1, 2, 3)"></i></p>
<p style="cursor: pointer">Click</p>
</main>"""


@pytest.mark.slow
def test_each_kind_of_fault_is_found(page):
    page.set_content(PAGE)

    with pytest.raises(AssertionError) as failure:
        check_page(page)

    for fault in (
        "in light: image-alt",
        "in dark: color-contrast",
        'at 360 px: "$59,276,000" is cut',
        'the word "experiment" is broken',
        "in the PDF: 'folded' is there 0 times",
        "0 of 1 bars",
        "needs a mouse",
        "does not show that it has the focus",
    ):
        assert fault in str(failure.value)
