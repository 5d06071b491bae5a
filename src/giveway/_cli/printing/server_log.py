"""Where a server's log goes."""

import io
import logging
import os
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_LARGEST_FILE = 10 << 20


class _LogFile(RotatingFileHandler):
    def _open(self) -> io.TextIOWrapper:
        """A crash writes to standard error, and that belongs in the same file."""
        stream = super()._open()
        os.dup2(stream.fileno(), sys.stderr.fileno())
        return stream


def log_to_standard_error() -> None:
    _log_to(logging.StreamHandler())


def log_to_file(path: Path) -> None:
    _log_to(_LogFile(path, "a", _LARGEST_FILE, 1, "utf-8", errors="backslashreplace"))


def _log_to(handler: logging.Handler) -> None:
    handler.setFormatter(_FORMAT)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("giveway").setLevel(logging.INFO)
