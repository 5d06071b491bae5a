"""This module posts warnings to a webhook, in the form that Slack takes."""

import asyncio
import html
import logging
from collections import deque
from typing import NamedTuple
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

_MAX_QUEUED_LINES = 500
_MAX_LINES_PER_POST = 20
_MIN_PAUSE = 1.0
_MAX_PAUSE = 300.0
_TIMEOUT = 10.0


class _Failure(NamedTuple):
    """This says why a post failed, in words that follow "the webhook"."""

    description: str
    is_transient: bool


class Webhook:
    """A Webhook queues lines of text, and posts them in batches. It backs off while posts fail."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lines: deque[str] = deque(maxlen=_MAX_QUEUED_LINES)
        self._has_lines = asyncio.Event()
        self.problem: str | None = None
        """Why the last post failed, if it did."""

    def post(self, text: str) -> None:
        # In Slack, a job named <!channel> would call everyone.
        self._lines.append(html.escape(text, quote=False))
        self._has_lines.set()

    async def run(self) -> None:
        pause = _MIN_PAUSE
        while True:
            await self._has_lines.wait()
            count = min(len(self._lines), _MAX_LINES_PER_POST)
            lines = [self._lines.popleft() for _ in range(count)]
            failure = await self._send("\n".join(lines))
            self._update_problem(failure)
            if failure and failure.is_transient:
                self._lines = deque([*lines, *self._lines], _MAX_QUEUED_LINES)
                pause = min(pause * 2, _MAX_PAUSE)
            else:
                pause = _MIN_PAUSE
            if not self._lines:
                self._has_lines.clear()
            await asyncio.sleep(pause)

    def _update_problem(self, failure: _Failure | None) -> None:
        if failure is None:
            self.problem = None
            return
        # The rest of the URL is a secret.
        problem = f"the webhook at {urlsplit(self._url).hostname} {failure.description}."
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    async def _send(self, text: str) -> _Failure | None:
        import aiohttp  # Slow to import, and most servers have no webhook.

        timeout = aiohttp.ClientTimeout(total=_TIMEOUT)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                session.post(self._url, json={"text": text}, allow_redirects=False) as response,
            ):
                status = response.status
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return _Failure(f"cannot be reached ({type(error).__name__})", is_transient=True)
        if status < 300:
            return None
        return _Failure(f"answers {status}", is_transient=status == 429 or status >= 500)
