"""This module keeps a costly value for many readers, and renews it as often as it can afford."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_SHORTEST_PAUSE = 1.0
_KEPT_PAST_ITS_PAUSE = 20.0
"""This is longer than an open page goes without asking."""


class Paced(Generic[T]):
    """After each making, this pauses for so many times its CPU time, up to `longest_pause`.

    Nothing is made unless someone asks, and a value that nobody has asked to renew is dropped.
    """

    def __init__(
        self,
        make: Callable[[], Awaitable[T]],
        times: int,
        longest_pause: float,
        on_drop: Callable[[], None] = lambda: None,
    ) -> None:
        self._make = make
        self._on_drop = on_drop
        self._times = times
        self._longest_pause = longest_pause
        self.last: T | None = None
        self.pause = _SHORTEST_PAUSE
        self._due_at = 0.0
        self._making: asyncio.Task[T] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    async def get(self, within: float) -> T | None:
        """Return a new value if one is due and comes within so many seconds, or else the last."""
        if self._making is None and time.monotonic() >= self._due_at:
            self._making = asyncio.create_task(self._renew())
            await asyncio.wait([self._making], timeout=within)
        elif self._making and self.last is None:
            await asyncio.wait([self._making], timeout=within)
        return self.last

    async def get_surely(self, within: float) -> T:
        """Do the same, but wait for as long as it takes if there is no last value."""
        value = await self.get(within)
        if value is None:
            self._making = self._making or asyncio.create_task(self._renew())
            return await asyncio.shield(self._making)
        return value

    def close(self) -> None:
        for pending in (self._making, self._expiry):
            if pending:
                pending.cancel()

    async def _renew(self) -> T:
        if self._expiry:
            self._expiry.cancel()
        # On a machine that its jobs keep busy, the time that passes would overstate the cost.
        began = time.process_time()
        try:
            self.last = await self._make()
        except Exception:
            self._drop()  # An old value must not pass for a current one.
            raise
        finally:
            self._making = None
            worked = time.process_time() - began
            self.pause = min(max(worked * self._times, _SHORTEST_PAUSE), self._longest_pause)
            self._due_at = time.monotonic() + self.pause
        loop = asyncio.get_running_loop()
        self._expiry = loop.call_later(self.pause + _KEPT_PAST_ITS_PAUSE, self._drop)
        return self.last

    def _drop(self) -> None:
        self.last = None
        self._on_drop()
