"""What a job says of a checkpoint: the content of its `saved` file, or the body of a request."""

import json
import os
import stat

MAX_REPORT_BYTES = 1024
_LONGEST_SPAN = 30 * 86400


class SaveReport:
    """`seconds` is how long it took. A job that `continues` is not to be stopped for this save.

    `ago` is for a report that comes late.
    """

    def __init__(self, seconds: float | None = None, continues: bool = False, ago: float = 0):
        self.seconds, self.continues, self.ago = seconds, continues, ago

    def encode(self) -> bytes:
        return json.dumps({key: value for key, value in vars(self).items() if value}).encode()

    @classmethod
    def decode(cls, text: bytes) -> "SaveReport":
        """Unknown keys are let by, since the job's library may be the newer."""
        try:
            fields = json.loads(text) if text.strip() else {}
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ValueError('a report is empty, or a JSON object such as {"seconds": 12.5}')
        if not isinstance(continues := fields.get("continues", False), bool):
            raise ValueError("continues must be true or false")
        return cls(_span(fields, "seconds"), continues, _span(fields, "ago") or 0)


def _span(fields: dict[str, object], key: str) -> float | None:
    if (value := fields.get(key)) is None:
        return None
    if isinstance(value, int | float) and value is not True and 0 <= value <= _LONGEST_SPAN:
        return float(value)
    raise ValueError(f"{key} must be a number of seconds, from 0 to {_LONGEST_SPAN}")


def read_save_report(path: str) -> tuple[float, SaveReport] | None:
    """When it was written, and what it says. The file is the job's, so it may be anything."""
    try:
        found = os.lstat(path)
        text = b""
        if found.st_size and stat.S_ISREG(found.st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                text = file.read(MAX_REPORT_BYTES) or b""
    except OSError:
        return None
    try:
        return found.st_mtime, SaveReport.decode(text)
    except ValueError:
        return found.st_mtime, SaveReport()
