"""This module measures the most memory that a job has used at one time.

The kernel knows each process's own peak exactly. What they use together has to be sampled.
A control group's `memory.peak` is no use here, since it counts every file that the job has read.
"""

import _thread
import contextlib
import time

from giveway._supervisor import cgroup, tree

_SAMPLE_EVERY = 0.5
_MAX_SHARE_OF_A_CPU = 0.01


class PeakMemory:
    """A PeakMemory keeps the highest of the amounts that it is told of, or samples."""

    def __init__(self, group: str | None) -> None:
        self._group = group
        self._largest_process = 0
        self._largest_sample = 0

    @property
    def mib(self) -> int:
        return -(-max(self._largest_process, self._largest_sample) >> 20)

    def note_exit(self, peak_kib: int) -> None:
        """Take the peak of a process that has ended, or of any that it has waited for."""
        self._largest_process = max(self._largest_process, peak_kib << 10)

    def start_sampling(self) -> None:
        """Sample in a thread, since a large process can take a second to measure.

        The supervisor must not fork after this.
        """
        _thread.start_new_thread(self._keep_sampling, ())  # Importing threading would take longer.

    def _keep_sampling(self) -> None:
        cost = 0.0
        while True:
            time.sleep(max(_SAMPLE_EVERY, cost / _MAX_SHARE_OF_A_CPU))
            before = time.thread_time()
            with contextlib.suppress(OSError):
                self._largest_sample = max(self._largest_sample, self._sample())
            cost = time.thread_time() - before

    def _sample(self) -> int:
        if self._group and (used := cgroup.memory_in_use(self._group)) is not None:
            return used
        processes = tree.read_tree().descendants()
        # The sum counts shared pages many times, but it is cheap, and is an upper bound.
        if len(processes) < 2 or sum(each.memory for each in processes) <= self._largest_sample:
            return 0
        return sum(each.proportional_memory() for each in processes)
