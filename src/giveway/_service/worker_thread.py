"""Blocking work, done in turn on a thread that the process does not wait for when it exits."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class WorkerThread:
    def __init__(self, name: str) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    async def do(self, work: Callable[[], T]) -> T:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._work.put((work, future))
        return await asyncio.wrap_future(future)

    def end_with(self, work: Callable[[], None]) -> None:
        self._work.put((work, concurrent.futures.Future()))
        self._work.put(None)

    def _serve(self) -> None:
        while item := self._work.get():
            work, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
