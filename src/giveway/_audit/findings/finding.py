"""This module defines a finding, and keeps any GPU from being counted in two."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from giveway._audit.fleet import Allocation, RunningJob

_MAX_NAMES = 3


class FindingKind(StrEnum):
    """These are the kinds of finding. Their values are public, in the report's JSON."""

    IDLE = "idle"
    HALF_PLACED = "half-placed"
    UNUSED_CARDS = "unused-cards"
    SLICEABLE = "sliceable"
    FRAGMENTED = "fragmented"
    RESERVED = "reserved"
    IDLE_QUOTA = "idle-quota"
    INVERTED = "inverted"
    DRAINED = "drained"
    STRANDED = "stranded"
    OTHER_PARTITION = "other-partition"
    TIME_LIMIT = "time-limit"


TITLES = {
    FindingKind.IDLE: "Allocated but idle",
    FindingKind.HALF_PLACED: "Partly scheduled gangs",
    FindingKind.UNUSED_CARDS: "Jobs that use only some of their GPUs",
    FindingKind.SLICEABLE: "Whole GPUs where a slice would do",
    FindingKind.FRAGMENTED: "Stranded by fragmentation",
    FindingKind.RESERVED: "Reserved and empty while jobs wait",
    FindingKind.IDLE_QUOTA: "Quota unused while another team waits",
    FindingKind.INVERTED: "Jobs waiting behind lower-priority jobs",
}
TITLES_ON_SLURM = {
    FindingKind.IDLE: TITLES[FindingKind.IDLE],
    FindingKind.UNUSED_CARDS: TITLES[FindingKind.UNUSED_CARDS],
    FindingKind.SLICEABLE: TITLES[FindingKind.SLICEABLE],
    FindingKind.DRAINED: "Nodes that are drained or down",
    FindingKind.STRANDED: "Stranded for lack of CPUs or memory",
    FindingKind.OTHER_PARTITION: "Free in another partition while jobs wait",
    FindingKind.FRAGMENTED: TITLES[FindingKind.FRAGMENTED],
    FindingKind.TIME_LIMIT: "Free while long time limits prevent backfill",
}


class Basis(StrEnum):
    """This says whether a finding was measured over time, or at one moment."""

    HISTORY = "history"
    SNAPSHOT = "snapshot"


class Finding(NamedTuple):
    """A finding is one case of waste, and is about one job or one drained node."""

    kind: FindingKind
    job_id: str
    team: str
    gpus: Counter[str]
    """The GPUs that it counts, by model."""
    evidence: str
    advice: str
    basis: Basis = Basis.SNAPSHOT


class UncountedGpus:
    """This tracks how much of each running job's GPUs no finding has counted yet."""

    def __init__(self, jobs: list[RunningJob]) -> None:
        self._uncounted = {job: [allocation.gpus for allocation in job.allocations] for job in jobs}

    def take(self, job: RunningJob, limit: int, only: Allocation | None = None) -> Counter[str]:
        """Count up to `limit` of a job's GPUs, or of `only` one allocation, by model."""
        uncounted = self._uncounted[job]
        taken = Counter[str]()
        for index, allocation in enumerate(job.allocations):
            if only is not None and allocation is not only:
                continue
            amount = min(uncounted[index], limit - taken.total())
            if amount > 0:
                uncounted[index] -= amount
                taken[allocation.model] += amount
        return taken


def first_few(names: Iterable[str]) -> str:
    """List the first few distinct names, as in `a, b, c and 4 more`."""
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MAX_NAMES])
    if len(distinct) > _MAX_NAMES:
        text += f" and {len(distinct) - _MAX_NAMES} more"
    return text
