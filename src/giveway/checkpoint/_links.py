"""The way to the scheduler, if there is one."""

import contextlib
import functools
import os

from giveway._protocol.save_report import SaveReport

_NOTICE_IN_A_POD = "/etc/giveway/notice"


class Link:
    """Outside Giveway there is nothing to hear, and nobody to tell."""

    scheduled = False
    in_a_pod = False
    notice_file = ""

    def has_notice(self) -> bool:
        try:
            return self.scheduled and os.stat(self.notice_file).st_size > 0
        except OSError:
            return False

    def place(self) -> str:
        """The same for ranks that would report to the same effect."""
        return self.notice_file

    def watching(self) -> None:
        pass

    def saved(self, report: SaveReport) -> None:
        """Training goes on even if the scheduler cannot be told."""

    def take_back(self) -> None:
        """The job that reported a save to stop on goes on after all."""

    def flush(self) -> None:
        pass


class MachineLink(Link):
    scheduled = True

    def __init__(self, notice_file: str, saved_file: str) -> None:
        self.notice_file, self._saved_file = notice_file, saved_file

    def place(self) -> str:
        return self._saved_file

    def watching(self) -> None:
        _write(os.environ.get("GIVEWAY_WATCHING_FILE"), b"")

    def saved(self, report: SaveReport) -> None:
        _write(self._saved_file, report.encode())


def _write(path: str | None, content: bytes) -> None:
    if path:
        partial = f"{path}.{os.getpid()}"
        with contextlib.suppress(OSError):
            with open(partial, "wb") as file:
                file.write(content)
            os.replace(partial, path)


@functools.cache
def find_link() -> Link:
    notice_file = os.environ.get("GIVEWAY_NOTICE_FILE") or _NOTICE_IN_A_POD
    if saved_file := os.environ.get("GIVEWAY_SAVED_FILE"):
        return MachineLink(notice_file, saved_file)
    if os.path.exists(notice_file):
        from giveway.checkpoint._pod_link import PodLink

        return PodLink(notice_file)
    return Link()
