"""A pod reports to the leading scheduler over HTTP, on a thread, so that no step waits for it."""

import hashlib
import http.client
import os
import socket
import threading
import time
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from giveway._protocol.run_files import boot_id
from giveway._protocol.save_report import SaveReport
from giveway.checkpoint._client import SchedulerClient
from giveway.checkpoint._errors import warn

_TIMEOUT = 3.0
_RETRY_INTERVAL = 2.0
_MAX_RETRY_INTERVAL = 60.0
_WARN_AFTER_FAILURES = 4


class _NotAccepted(Exception):
    """No replica of the scheduler accepted a report."""


class _Message(NamedTuple):
    """A message reports a save. With no report in it, it says that the job polls for notice."""

    report: SaveReport | None
    queued_at: float

    @property
    def is_final_save(self) -> bool:
        """Whether the job has saved in order to be stopped."""
        return self.report is not None and not self.report.continues


class PodClient(SchedulerClient):
    """A PodClient reads its notice, token and the scheduler's address from a mounted volume."""

    scheduled = True
    in_pod = True

    def __init__(self, notice_file: str) -> None:
        super().__init__()
        self.notice_file = notice_file
        self._changed = threading.Condition()
        self._sender: threading.Thread | None = None
        self._pending: _Message | None = None
        """The message to send. Only the latest matters, so there is no queue."""
        self._delivered: _Message | None = None
        self._has_warned_of_missing_files = False

    def attempt(self) -> str:
        return boot_id()

    def identity(self) -> str:
        return hashlib.sha256(self._read("token").encode()).hexdigest()

    def run_key(self) -> str:
        """A pod's attempts are counted from 1 again after a failure, so go by its job's id."""
        return os.environ.get("GIVEWAY_JOB_ID") or self.identity()

    def report_watching(self) -> None:
        if self._pending is None:
            self._enqueue(None)

    def report_save(self, report: SaveReport) -> None:
        self._enqueue(report)

    def retract_report(self) -> None:
        with self._changed:
            self._pending = None

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending in (None, self._delivered), _TIMEOUT)

    def _read(self, name: str) -> str:
        """Read a file of the volume. Nothing is cached, since the kubelet renews the token."""
        try:
            path = os.path.join(os.path.dirname(self.notice_file), name)
            with open(path, encoding="ascii", errors="replace") as file:
                return file.read().strip()
        except OSError:
            return ""

    def _enqueue(self, report: SaveReport | None) -> None:
        with self._changed:
            if not (self._read("token") and self._read("report-to")):
                if self._delivered is None and not self._has_warned_of_missing_files:
                    warn(
                        f"no token or no report-to is beside {self.notice_file}, so the scheduler "
                        "hears of no checkpoint, and waits out the whole grace."
                    )
                self._has_warned_of_missing_files = True
                return
            self._pending = _Message(report, time.monotonic())
            self._changed.notify_all()
            if not (self._sender and self._sender.is_alive()):
                self._sender = threading.Thread(
                    target=self._send_forever, name="giveway", daemon=True
                )
                self._sender.start()

    def _send_forever(self) -> None:
        """Send each pending message. A final save is sent repeatedly, as the leader may change."""
        failures = 0
        while True:
            with self._changed:
                message = self._changed.wait_for(lambda: self._pending)
            assert message is not None
            # A job that has stopped has lost nothing since its save.
            ago = 0 if message.is_final_save else time.monotonic() - message.queued_at
            try:
                self._post(message.report, ago)
                failures = 0
            except (_NotAccepted, OSError, ValueError) as error:
                failures += 1
                if failures == _WARN_AFTER_FAILURES:
                    warn(f"the scheduler is not hearing of this job's checkpoints: {error}")

            pause = _RETRY_INTERVAL
            if not message.is_final_save:
                pause = min(_RETRY_INTERVAL * (1 + failures), _MAX_RETRY_INTERVAL)
            with self._changed:
                if not failures:
                    self._delivered = message
                    if self._pending is message and not message.is_final_save:
                        self._pending = None
                    self._changed.notify_all()
                self._changed.wait_for(partial(self._has_new_final_save, message), pause)

    def _has_new_final_save(self, last_sent: _Message) -> bool:
        pending = self._pending
        return pending is not None and pending is not last_sent and pending.is_final_save

    def _post(self, report: SaveReport | None, ago: float) -> None:
        """Try each address of the scheduler's name. Every replica but the leader answers 503."""
        url = urlsplit(self._read("report-to"))
        path = "/v1/saved" if report else "/v1/watching"
        body = SaveReport(report.seconds, report.continues, ago).encode() if report else b""
        headers = {"Authorization": f"Bearer {self._read('token')}", "Host": url.netloc}
        port = url.port or 80
        problem = ""
        for *_, address in socket.getaddrinfo(url.hostname, port, type=socket.SOCK_STREAM):
            connection = http.client.HTTPConnection(str(address[0]), port, timeout=_TIMEOUT)
            try:
                connection.request("POST", path, body, headers)
                response = connection.getresponse()
                if response.status < 300:
                    return
                problem = response.read(300).decode(errors="replace").strip()
                if response.status != 503:
                    break
            except (OSError, http.client.HTTPException) as error:
                problem = str(error)
            finally:
                connection.close()
        raise _NotAccepted(f"{url.netloc}: {problem}")
