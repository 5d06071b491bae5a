"""This module keeps one connection to the API server open, for commands that stay or do much."""

import asyncio
import concurrent.futures
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig
from giveway._protocol.client import NoAnswer
from giveway._protocol.errors import NOT_ALLOWED, UserError

T = TypeVar("T")

_WRITE_WITHIN = 30.0


class Session:
    """A Session runs requests in a thread of its own, so that streams go on between calls."""

    def __init__(self, config: ClusterConfig) -> None:
        credentials = Credentials(config)

        async def connect() -> Api:
            return Api(credentials, _permit_write, retries_denials=False)

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=(self._loop,), daemon=True).start()
        self.api = self.start(connect()).result()
        weakref.finalize(self, _close, self._loop, self.api)

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Awaitable[T], if_denied: int = NOT_ALLOWED) -> T:
        """Wait for some work, and turn the API server's errors into UserError.

        At Ctrl-C the work is cancelled, and has the time to finish what must not be left half done.
        """
        is_under_way = threading.Lock()

        async def explained() -> T:
            with is_under_way:
                try:
                    return await work
                except ApiError as error:
                    raise self.explain(error, if_denied) from None

        future = self.start(explained())
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            with is_under_way:
                raise

    def explain(self, error: ApiError, if_denied: int = NOT_ALLOWED) -> UserError:
        """Return a NoAnswer if the API server may only be away for a while."""
        explained = self.api.explain(error)
        if error.is_transient and error.status != 401:
            return NoAnswer(str(explained))
        return UserError(str(explained), if_denied) if error.status == 403 else explained


async def to_its_end(work: Callable[[], Awaitable[None]]) -> None:
    """Do some work whole, even if this task is cancelled meanwhile."""
    task = asyncio.ensure_future(work())
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


async def _permit_write() -> float:
    return _WRITE_WITHIN


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _close(loop: asyncio.AbstractEventLoop, api: Api) -> None:
    async def close() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await api.__aexit__()

    closed = asyncio.run_coroutine_threadsafe(close(), loop)
    closed.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    # The garbage collector may call this in the loop's own thread, so the wait has a limit.
    concurrent.futures.wait([closed], timeout=1)
