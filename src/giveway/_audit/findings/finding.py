"""This module defines a finding, and keeps any GPU from being counted in two."""

from collections import Counter
from enum import StrEnum
from typing import NamedTuple

from giveway._audit.fleet import Allocation, RunningJob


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


class Basis(StrEnum):
    """This says whether a finding was measured over time, or at one moment."""

    HISTORY = "history"
    SNAPSHOT = "snapshot"


class Finding(NamedTuple):
    """A finding is one case of waste, and is about one job."""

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
