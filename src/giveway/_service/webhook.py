"""Posting warnings to a webhook, in the form that Slack takes."""

import asyncio
import html
import logging
from collections import deque
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

_MOST_WAITING, _LINES_IN_A_POST = 500, 20
_PAUSE, _LONGEST_PAUSE = 1.0, 300.0
_ANSWER_WITHIN = 10.0


class Webhook:
    def __init__(self, url: str) -> None:
        self._url = url
        self._lines: deque[str] = deque(maxlen=_MOST_WAITING)
        self._news = asyncio.Event()
        self.problem: str | None = None

    def post(self, text: str) -> None:
        # In Slack, a job named <!channel> would call everyone.
        self._lines.append(html.escape(text, quote=False))
        self._news.set()

    async def run(self) -> None:
        pause = _PAUSE
        while await self._news.wait():
            lines = [self._lines.popleft() for _ in range(min(len(self._lines), _LINES_IN_A_POST))]
            failure, may_pass = await self._send("\n".join(lines))
            # The rest of the URL is a secret.
            problem = failure and f"the webhook at {urlsplit(self._url).hostname} {failure}."
            if problem and problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem
            if may_pass:
                self._lines = deque([*lines, *self._lines], _MOST_WAITING)
            if not self._lines:
                self._news.clear()
            pause = min(pause * 2, _LONGEST_PAUSE) if may_pass else _PAUSE
            await asyncio.sleep(pause)

    async def _send(self, text: str) -> tuple[str | None, bool]:
        import aiohttp

        timeout = aiohttp.ClientTimeout(total=_ANSWER_WITHIN)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                session.post(self._url, json={"text": text}, allow_redirects=False) as answer,
            ):
                failure = f"answers {answer.status}" if answer.status >= 300 else None
                return failure, answer.status == 429 or answer.status >= 500
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return f"cannot be reached ({type(error).__name__})", True
