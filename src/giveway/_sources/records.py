"""A history, whatever it was read from, and before any policy or fleet is applied to it."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from giveway._model.job import Checkpointing
from giveway._model.resources import Node, Topology
from giveway._protocol.errors import UserError
from giveway._sources.files.skipped_rows import SkippedRows

T = TypeVar("T")

NO_GPU = "it asked for no GPU"
NEVER_STARTED = "it never started, so its length is unknown"
_LISTED_TWICE = "it is listed again"


class RecordedRequest(NamedTuple):
    """For the whole job. It spread over `nodes`, or else over as few as can be, or was `pods`."""

    gpus: float
    cpus: float = 0
    memory: float = 0
    models: tuple[str, ...] = ()
    nodes: int = 0
    topology: Topology | None = None
    pods: "tuple[RecordedRequest, ...]" = ()


class JobMetadata(NamedTuple):
    """Whose a job was, and what it was called.

    `classes` are its QOS, partition or PriorityClass. On Kubernetes, `team` is its namespace, and
    `queue` is the team that it asked for. One that `stays` cannot be stopped and started again.
    """

    team: str
    user: str
    tier: str = ""
    classes: tuple[str, ...] = ()
    checkpointing: Checkpointing | None = None
    queue: str | None = None
    priority: int | None = None
    stays: bool = False


class HistoryRecord(Struct, gc=False):
    """`start` is when it really started. `spans` are its runs, from then, if it had several."""

    id: str
    line: int
    metadata: JobMetadata
    request: RecordedRequest
    submit: float
    duration: float
    start: float | None = None
    preemptions: int = 0
    redone: float = 0
    spans: tuple[tuple[float, float], ...] = ()


class FleetSpec(NamedTuple):
    nodes: list[Node]
    owners: dict[str, str]
    notes: list[str]

    @property
    def gpus(self) -> int:
        return sum(len(node.devices) for node in self.nodes)

    @property
    def models(self) -> set[str]:
        return {card.model for node in self.nodes for card in node.devices}


class History:
    """`assumptions` are what reading it took for granted. `origin` is the date of second 0."""

    def __init__(self, source: str, format: str) -> None:
        self.source, self.format = source, format
        self.records: list[HistoryRecord] = []
        self.skipped = SkippedRows()
        self.assumptions: list[str] = []
        self.notes: list[str] = []
        self.fleet: FleetSpec | None = None
        self.origin: float | None = None
        self.knows_preemptions = self.knows_redone = False
        self.is_excerpt = True
        """Whether it lacks the jobs that ended before some moment, as an export does."""
        self._places: dict[str, int] = {}
        self._shared: dict[Any, Any] = {}

    @property
    def has_starts(self) -> bool:
        return all(record.start is not None for record in self.records)

    @property
    def work(self) -> float:
        """In GPU-seconds."""
        return sum(record.request.gpus * record.duration for record in self.records)

    def named(self, name: str) -> HistoryRecord | None:
        return self.records[self._places[name]] if name in self._places else None

    def add(self, record: HistoryRecord, *, may_repeat: bool = False) -> None:
        """Exports that overlap list a run twice, and the later knows more. Names are reused."""
        record.metadata, record.request = self._share(record.metadata), self._share(record.request)
        for name in self._names_for(record):
            if (other := self.named(name)) is None:
                record.id, self._places[name] = name, len(self.records)
                self.records.append(record)
                return
            if may_repeat and (other.submit, other.start) == (record.submit, record.start):
                self.skipped.add(_LISTED_TWICE, record.line or name)
                if record.duration >= other.duration:
                    record.id, self.records[self._places[name]] = name, record
                return

    def _names_for(self, record: HistoryRecord) -> Iterator[str]:
        yield record.id
        yield f"{record.id}@{record.submit:.0f}"
        yield from (f"{record.id}#{number}" for number in itertools.count(len(self.records)))

    def close(self, *, is_dated: bool, if_empty: str) -> "History":
        self._places, self._shared = {}, {}
        if not self.records:
            causes = f" Left out: {self.skipped}." if self.skipped.all() else ""
            raise UserError(f"{self.source}: there are no jobs to replay.{causes} {if_empty}")
        self.records.sort(key=lambda record: record.submit)
        self.origin = self.records[0].submit if is_dated else None
        for record in self.records:
            record.submit -= self.origin or 0
            if record.start is not None:
                # Clocks go back, and differ between machines.
                record.start = max(record.start - (self.origin or 0), record.submit)
        return self

    def _share(self, value: T) -> T:
        found: T = self._shared.setdefault(value, value)
        return found
