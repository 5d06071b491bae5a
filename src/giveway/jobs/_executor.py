"""This module has the Executor, which runs each call as a job."""

import concurrent.futures
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, Unpack

from giveway.jobs._call_jobs import name_of, prepare_call, remove_old_calls, spec_for_calls
from giveway.jobs._call_queue import CallQueue
from giveway.jobs._errors import JobError, as_job_errors
from giveway.jobs._future import Call, Future
from giveway.jobs._options import Options
from giveway.jobs._scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")

_AT_ONCE_WITHOUT_RESOURCES = 64
"""As in a sweep, nothing else bounds jobs that ask for no GPU and no CPU."""


class Executor(concurrent.futures.Executor):
    """An Executor is a `concurrent.futures.Executor` that runs each call as a job.

    Every job gets these options, which are those of `submit`. `at_once` is the most calls that are
    jobs at any moment, and the others are held back in this process.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        with as_job_errors():
            self._scheduler = Scheduler(options)
        spec = spec_for_calls(self._scheduler, options)
        default_cap = _AT_ONCE_WITHOUT_RESOURCES if spec.gpus == 0 and not spec.cpu else None
        self._spec = spec._replace(at_once=None)
        self._queue = CallQueue(self._scheduler, spec.at_once or default_cap)
        with as_job_errors():
            self._scheduler.check(self._spec._replace(command=[sys.executable]))
        remove_old_calls(self._scheduler)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run `fn(*args, **kwargs)` as a job.

        On this machine it has the folder and the environment as they are now.
        The call is pickled at once. If it cannot be, this raises JobError.
        """
        if not callable(fn):
            raise JobError("an Executor runs functions. For a command, use jobs.submit.")
        spec = self._spec
        if self._scheduler.shares_files:
            spec = spec._replace(folder=_current_folder(), environment=dict(os.environ))
        function = functools.partial(fn, *args, **kwargs)
        call = Call(self._scheduler, *prepare_call(self._scheduler, function, spec))
        with as_job_errors():
            self._queue.add(call)
        return call.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Yield `fn`'s value for each item, in order. One job makes `chunksize` of the calls."""
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1.")
        if chunksize == 1 or not callable(fn):
            return super().map(fn, *iterables, timeout=timeout)
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])

        def call_each(chunk: list[tuple[Any, ...]]) -> list[T]:
            return [fn(*arguments) for arguments in chunk]

        call_each.__name__ = name_of(fn) or call_each.__name__
        return itertools.chain.from_iterable(super().map(call_each, chunks, timeout=timeout))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels those that have not started.

        Ctrl-C during the wait cancels every call, and the jobs that are running too.
        """
        self._queue.close()
        with self._queue.cancelling_on_interrupt():
            if cancel_futures:
                self._queue.cancel(even_if_started=False)
            if wait:
                self._queue.wait()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._queue.interrupt()
        else:
            self.shutdown()


def _current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise JobError("the current folder no longer exists. Change to one that does.") from None
