"""This module keeps blocking work off the event loop."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class WorkerThread:
    """A WorkerThread makes blocking calls, one at a time.

    Unlike an executor's, its thread is a daemon, so a call that hangs does not delay the exit.
    """

    def __init__(self, name: str) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    async def call(self, work: Callable[[], T]) -> T:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._work.put((work, future))
        return await asyncio.wrap_future(future)

    def close(self, clean_up: Callable[[], None]) -> None:
        """Have the thread finish its queue, call `clean_up` and end. This does not wait for it."""
        self._work.put((clean_up, concurrent.futures.Future()))
        self._work.put(None)

    def _serve(self) -> None:
        while item := self._work.get():
            work, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
