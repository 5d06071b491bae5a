"""This module runs a search's replays side by side, on every core that the process may use."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, Generic, Self, TypeVar

from giveway._protocol.errors import UserError

Task = TypeVar("Task", bound=Hashable)
Result = TypeVar("Result")

OnFinished = Callable[[], object]
"""A replay calls this as each of its jobs finishes."""
ShowProgress = Callable[[str, float], object]
"""It is told what is being done, and what fraction of that is done."""

_LONGEST_WAIT = 0.1
_FEWER_CORES = "Give Giveway fewer cores, as with 'taskset -c 0 giveway simulate ...'."

_run_in_worker: Callable[[Any, int], Any]
"""This is set in each worker process, and in no other."""


def no_progress(title: str, fraction: float) -> None:
    pass


def usable_cores() -> int:
    """Return how many replays can run at once, by the CPUs allowed and the memory that is free."""
    # These are slow to load, and a short history needs neither.
    import loky
    import psutil

    if multiprocessing.current_process().daemon:
        return 1  # A worker of the caller's own pool may have no children.
    # A worker comes to be about as large as this process, which has replayed the history already.
    fit_in_memory = psutil.virtual_memory().available // psutil.Process().memory_info().rss
    return max(1, min(int(loky.cpu_count()), fit_in_memory))


class _Abandoned(Exception):
    """This ends a replay whose result is no longer wanted."""


class ReplayPool(Generic[Task, Result]):
    """A ReplayPool runs the tasks that are wanted most, and abandons those that no longer are.

    Its workers are forked. So they have the history without its being sent, and they do not run
    the caller's script again, which may have no main guard. A pool of one uses a thread instead.
    """

    results: dict[Task, Result]
    """The results so far."""

    def __init__(self, replay: Callable[[Task, OnFinished], Result], size: int) -> None:
        self.results = {}
        self._replay = replay
        self._size = size
        self._running: dict[futures.Future[Result], tuple[Task, int]] = {}
        """Each task that is under way, with its slot in the arrays that the workers share."""
        self._executor: futures.Executor
        self._run: Callable[[Task, int], Result]
        self._is_abandoned: Any
        self._jobs_finished: Any
        if size == 1:
            self._is_abandoned, self._jobs_finished = [False], [0]
            self._executor = futures.ThreadPoolExecutor(1)
            self._run = self._run_in_slot
        else:
            context = multiprocessing.get_context("fork")
            with _explaining_failures():
                self._is_abandoned = context.RawArray("b", size)
                self._jobs_finished = context.RawArray("q", size)
                set_up = partial(_set_up_worker, self._run_in_slot)
                self._executor = futures.ProcessPoolExecutor(size, context, set_up)
            self._run = _call_in_worker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_abandoned[:] = [True] * self._size
        self._executor.shutdown()

    def work_on(self, wanted: Iterable[Task]) -> None:
        """Run the first of these tasks that have no result. Return when one has, or in a moment."""
        undone = (task for task in wanted if task not in self.results)
        first = dict.fromkeys(itertools.islice(undone, self._size))
        for task, slot in self._running.values():
            if task in first:
                del first[task]
            else:
                self._is_abandoned[slot] = True

        free = set(range(self._size)) - {slot for _, slot in self._running.values()}
        with _explaining_failures():
            for task, slot in zip(first, free, strict=False):
                self._start(task, slot)
            ended, _ = futures.wait(self._running, _LONGEST_WAIT, futures.FIRST_COMPLETED)
            for future in ended:
                task, _slot = self._running.pop(future)
                with contextlib.suppress(_Abandoned):
                    self.results[task] = future.result()

    def under_way(self) -> list[Task]:
        return [task for task, _slot in self._running.values()]

    def jobs_finished(self, task: Task) -> int:
        """Return how far a task that is under way has got."""
        slots = (slot for each, slot in self._running.values() if each == task)
        return sum(self._jobs_finished[slot] for slot in slots)

    def _start(self, task: Task, slot: int) -> None:
        self._is_abandoned[slot] = False
        self._jobs_finished[slot] = 0
        # The workers start here, and keep this mask. A terminal sends Ctrl-C to all of them, but
        # it is for the caller to say what that ends.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._running[self._executor.submit(self._run, task, slot)] = (task, slot)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run_in_slot(self, task: Task, slot: int) -> Result:
        def on_finished() -> None:
            if self._is_abandoned[slot]:
                raise _Abandoned
            self._jobs_finished[slot] += 1

        return self._replay(task, on_finished)


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        problem = "a process that replays was killed, perhaps for lack of memory."
        raise UserError(f"{problem} {_FEWER_CORES}") from None
    except OSError as error:
        problem = f"cannot start a process for each core: {error.strerror}."
        raise UserError(f"{problem} {_FEWER_CORES}") from None


def _set_up_worker(run: Callable[[Any, int], Any]) -> None:
    global _run_in_worker
    _run_in_worker = run
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _call_in_worker(task: Any, slot: int) -> Any:
    return _run_in_worker(task, slot)


def _exit_with_parent() -> None:
    """A worker would otherwise wait for ever for a task from a parent that has been killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
