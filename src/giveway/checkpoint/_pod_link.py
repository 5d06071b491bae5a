"""Reporting from a pod to the leader, on a thread, so that no step waits for the network."""

import hashlib
import http.client
import os
import socket
import threading
import time
from functools import partial
from urllib.parse import urlsplit

from giveway._protocol.save_report import SaveReport
from giveway.checkpoint._errors import warn
from giveway.checkpoint._links import Link

_ANSWER_WITHIN = 3.0
_AGAIN_AFTER = 2.0
_LONGEST_PAUSE = 60.0
_WARN_AFTER_FAILURES = 4


class _NotTaken(Exception):
    pass


class PodLink(Link):
    scheduled = in_a_pod = True

    def __init__(self, notice_file: str) -> None:
        self.notice_file = notice_file
        self._news = threading.Condition()
        self._sender: threading.Thread | None = None
        # Only the latest matters. With no save in it, it says that the job is watching.
        self._unsent: tuple[SaveReport | None, float] | None = None
        self._taken: object = None

    def _read(self, name: str) -> str:
        """Each time, since the kubelet renews the token."""
        try:
            path = os.path.join(os.path.dirname(self.notice_file), name)
            with open(path, encoding="ascii", errors="replace") as file:
                return file.read().strip()
        except OSError:
            return ""

    def place(self) -> str:
        return hashlib.sha256(self._read("token").encode()).hexdigest()

    def watching(self) -> None:
        if self._unsent is None:
            self._post_soon(None)

    def saved(self, report: SaveReport) -> None:
        self._post_soon(report)

    def take_back(self) -> None:
        with self._news:
            self._unsent = None

    def flush(self) -> None:
        with self._news:
            self._news.wait_for(lambda: self._unsent in (None, self._taken), _ANSWER_WITHIN)

    def _post_soon(self, report: SaveReport | None) -> None:
        with self._news:
            if not (self._read("token") and self._read("report-to")):
                if self._taken is None:
                    warn(
                        f"no token or no report-to is beside {self.notice_file}, so the scheduler "
                        "hears of no checkpoint, and waits out the whole grace."
                    )
                self._taken = ()
                return
            self._unsent = (report, time.monotonic())
            self._news.notify_all()
            if not (self._sender and self._sender.is_alive()):
                self._sender = threading.Thread(target=self._send, name="giveway", daemon=True)
                self._sender.start()

    def _send(self) -> None:
        """A save to stop on is said again and again, in case the leader changes."""
        failures = 0
        while True:
            with self._news:
                unsent = self._news.wait_for(lambda: self._unsent)
            assert unsent is not None
            report, at = unsent
            try:
                # A job that has stopped has lost nothing since.
                self._post(report, ago=0 if _is_to_stop(unsent) else time.monotonic() - at)
                failures = 0
            except (_NotTaken, OSError, ValueError) as error:
                if (failures := failures + 1) == _WARN_AFTER_FAILURES:
                    warn(f"the scheduler is not hearing of this job's checkpoints: {error}")
            to_stop = _is_to_stop(unsent)
            with self._news:
                if not failures:
                    self._taken = unsent
                    if self._unsent is unsent and not to_stop:
                        self._unsent = None
                    self._news.notify_all()
                pause = min(_AGAIN_AFTER * (1 if to_stop else 1 + failures), _LONGEST_PAUSE)
                self._news.wait_for(partial(self._has_urgent_news, unsent), pause)

    def _has_urgent_news(self, sent: object) -> bool:
        return self._unsent is not sent and _is_to_stop(self._unsent)

    def _post(self, report: SaveReport | None, ago: float) -> None:
        """The name has an address for each replica, and only the leader takes a report."""
        url = urlsplit(self._read("report-to"))
        path = "/v1/saved" if report else "/v1/watching"
        body = SaveReport(report.seconds, report.continues, ago).encode() if report else b""
        headers = {"Authorization": f"Bearer {self._read('token')}", "Host": url.netloc}
        port, why = url.port or 80, ""
        for *_, address in socket.getaddrinfo(url.hostname, port, type=socket.SOCK_STREAM):
            connection = http.client.HTTPConnection(str(address[0]), port, timeout=_ANSWER_WITHIN)
            try:
                connection.request("POST", path, body, headers)
                answer = connection.getresponse()
                if answer.status < 300:
                    return
                why = answer.read(300).decode(errors="replace").strip()
                if answer.status != 503:
                    break
            except (OSError, http.client.HTTPException) as error:
                why = str(error)
            finally:
                connection.close()
        raise _NotTaken(f"{url.netloc}: {why}")


def _is_to_stop(unsent: tuple[SaveReport | None, float] | None) -> bool:
    return bool(unsent and unsent[0] and not unsent[0].continues)
