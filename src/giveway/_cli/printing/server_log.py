"""This module sends a server's log to standard error, or to a file."""

import io
import logging
import os
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

from giveway._protocol.errors import UserError

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_MAX_FILE_BYTES = 10 << 20


class _LogFile(RotatingFileHandler):
    """This log file also takes standard error, so that a crash's traceback is in it."""

    def _open(self) -> io.TextIOWrapper:
        stream = super()._open()
        os.dup2(stream.fileno(), sys.stderr.fileno())
        return stream

    def shouldRollover(self, record: logging.LogRecord) -> int:
        if self.stream and not os.fstat(self.stream.fileno()).st_nlink:
            # It has been removed, and nobody could read what is added to it.
            removed = self.stream
            self.stream = self._open()
            removed.close()
        return super().shouldRollover(record)


def log_to_standard_error() -> None:
    _log_to(logging.StreamHandler())


def log_to_file(path: Path) -> None:
    try:
        handler = _LogFile(
            path,
            maxBytes=_MAX_FILE_BYTES,
            backupCount=1,
            encoding="utf-8",
            errors="backslashreplace",
        )
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}.") from None
    _log_to(handler)


def _log_to(handler: logging.Handler) -> None:
    handler.setFormatter(_FORMAT)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("giveway").setLevel(logging.INFO)
