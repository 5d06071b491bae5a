"""This module sends a server's log to standard error, or to a file."""

import io
import logging
import os
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_MAX_FILE_BYTES = 10 << 20


class _LogFile(RotatingFileHandler):
    """This log file also takes standard error, so that a crash's traceback is in it."""

    def _open(self) -> io.TextIOWrapper:
        stream = super()._open()
        os.dup2(stream.fileno(), sys.stderr.fileno())
        return stream


def log_to_standard_error() -> None:
    _log_to(logging.StreamHandler())


def log_to_file(path: Path) -> None:
    _log_to(
        _LogFile(
            path,
            maxBytes=_MAX_FILE_BYTES,
            backupCount=1,
            encoding="utf-8",
            errors="backslashreplace",
        )
    )


def _log_to(handler: logging.Handler) -> None:
    handler.setFormatter(_FORMAT)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("giveway").setLevel(logging.INFO)
