"""This module keeps a copy of the list of drained GPUs, outside the job store.

A GPU is drained because it is faulty or lent out, which stays so when the store is lost.
"""

import contextlib

import msgspec

from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json, write_json


class DrainsCopy:
    """The copy is up to date or absent, so it prevails over a store that may be an older one."""

    def __init__(self, home: Home) -> None:
        self._path = home.drains
        self.devices: list[str] | None = None
        """What the file lists, or None if there is no sound file."""
        with contextlib.suppress(OSError, msgspec.ValidationError):
            stored = read_json(str(self._path)) or {}
            self.devices = msgspec.convert(stored.get("devices"), list[str])

    def keep(self, devices: list[str]) -> None:
        """Copy a list that the store has just been given."""
        if devices == (self.devices or []):
            return
        try:
            write_json(str(self._path), {"devices": devices})
        except OSError:
            self.devices = None
            with contextlib.suppress(OSError):
                self._path.unlink()
        else:
            self.devices = list(devices)
