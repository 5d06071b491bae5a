"""This module counts the attempts that a job has made and that no restart record tells of.

Those are the ones that failed, and those from before a rerun, which makes a Job anew.
"""

from collections.abc import Iterable
from typing import NamedTuple

from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._kube.stored.attempts_note import AttemptsNote

_MOST_REMEMBERED = 50_000


class _LastRun(NamedTuple):
    """Of two of these the later is the greater, and within one run the pod that failed."""

    started_at: float
    failed_attempt: int
    """It is 0 if the pod succeeded, since the next then begins other work."""


class AttemptCounts:
    """This stores nothing. A Job keeps its failed pods, from which a new leader learns the same."""

    def __init__(self) -> None:
        self._last_runs: dict[str, _LastRun] = {}
        """By owner key, with the one that was last heard of at the end."""

    def note_ended_pods(self, groups: Iterable[PodGroup]) -> None:
        for group in groups:
            for info in group.pods:
                if (record := info.record) and record.owner_key and info.pod.has_ended:
                    has_failed = info.pod.status.phase == "Failed"
                    run = _LastRun(record.started_at, record.progress.attempts if has_failed else 0)
                    known = self._last_runs.pop(record.owner_key, run)
                    self._last_runs[record.owner_key] = max(known, run)
        while len(self._last_runs) > _MOST_REMEMBERED:
            del self._last_runs[next(iter(self._last_runs))]

    def before(self, info: PodInfo, *, in_core: bool) -> int:
        """Return the number of the last such attempt that a waiting pod follows, or 0."""
        run = self._last_runs.get(info.owner_key(in_core=in_core) or "")
        noted = AttemptsNote.read(info.workload.keys if info.workload else {})
        return max(run.failed_attempt if run else 0, noted.number)
