"""The annotation for maintenance is read as people type it, and written so that it reads back."""

import pytest

from giveway._kube.translate.maintenance import Window, parse_window, split_windows

START = 1925971200.0


@pytest.mark.parametrize(
    ("text", "window"),
    [
        ("2031-01-12T08:00Z", Window(START)),
        ("2031-01-12T08:00Z:", Window(START)),
        ("2031-01-12T08:00:00Z for 4h: new driver", Window(START, 14400, "new driver")),
        ("2031-01-12 09:00 Europe/Berlin for 1:30:00", Window(START, 5400)),
        ("2031-01-12T09:00+01:00: wait for RMA: 17", Window(START, None, "wait for RMA: 17")),
        (" 2031-01-12T08:00Z\N{NO-BREAK SPACE} for 2 days;\r\n", Window(START, 172800)),
    ],
)
def test_window_is_read_and_written(text, window):
    [only] = split_windows(text)

    assert parse_window(only) == window
    assert parse_window(str(window)).name == parse_window(only).name


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("", "is not a time"),
        ("true", "is not a time"),
        ("now for 4h", "depends on when it is read"),
        ("2031-01-12 for 4h", "Add a time"),
        ("2031-01-12T08:00Z for", "is not a duration"),
        ("2031-01-12T08:00Z for 4", "has no unit"),
        ("2031-01-12T08:00Z for 0s", "more than 0"),
        ("2031-01-12T08:00Z for 4h new driver", "is not a duration"),
        (f"2031-01-12T08:00Z: {'x' * 101}", "up to 100"),
        ("2031-01-12T08:00Z: \x1b[2J", "printable"),
    ],
)
def test_bad_window_is_refused_with_the_form(text, saying):
    [only] = split_windows(text)

    with pytest.raises(ValueError, match=f"{saying}.*The whole form is"):
        parse_window(only)
