"""A job reports a checkpoint in its `saved` file, or from a pod in the body of a request."""

import json
import os
import signal
import stat

MAX_REPORT_BYTES = 1024
_MAX_SECONDS = 30 * 86400


class SaveReport:
    """A SaveReport is what a job says about a checkpoint that it has finished."""

    def __init__(
        self, seconds: float | None = None, continues: bool = False, ago: float = 0
    ) -> None:
        self.seconds = seconds
        """How long the save took."""
        self.continues = continues
        """Whether the job carries on, and so must not be stopped because of this save."""
        self.ago = ago
        """How long ago the save ended, if the report comes late."""

    def encode(self) -> bytes:
        return json.dumps({key: value for key, value in vars(self).items() if value}).encode()

    @classmethod
    def decode(cls, text: bytes) -> "SaveReport":
        """Parse a report. Unknown keys are ignored, since the job's library may be newer."""
        try:
            fields = json.loads(text) if text.strip() else {}
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ValueError('a report is empty, or a JSON object such as {"seconds": 12.5}')
        continues = fields.get("continues", False)
        if not isinstance(continues, bool):
            raise ValueError("continues must be true or false")
        return cls(_read_seconds(fields, "seconds"), continues, _read_seconds(fields, "ago") or 0)


def exit_codes_after_saving(signum: int = signal.SIGTERM) -> set[int]:
    """Return the exit codes that suggest no failure, in a job that reports nothing."""
    return {0, os.EX_TEMPFAIL, 128 + signal.SIGTERM, 128 + signum}


def _read_seconds(fields: dict[str, object], key: str) -> float | None:
    value = fields.get(key)
    if value is None:
        return None
    if isinstance(value, int | float) and value is not True and 0 <= value <= _MAX_SECONDS:
        return float(value)
    raise ValueError(f"{key} must be a number of seconds, from 0 to {_MAX_SECONDS}")


def read_save_report(path: str) -> tuple[float, SaveReport] | None:
    """Return when a report was written, and the report. The job's file may be anything at all."""
    try:
        status = os.lstat(path)
        text = b""
        if status.st_size and stat.S_ISREG(status.st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                text = file.read(MAX_REPORT_BYTES) or b""
    except OSError:
        return None
    try:
        return status.st_mtime, SaveReport.decode(text)
    except ValueError:
        return status.st_mtime, SaveReport()
