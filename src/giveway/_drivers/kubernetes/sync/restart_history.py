"""The age and history that a stopped pod leaves to the pod that replaces it."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._model.checkpoints import NO_CHECKPOINTS, CheckpointStats, NoticeOutcome, worst
from giveway._model.reasons import Preempted, Reclaimed, TimeLimitReached

_KEPT_FOR = 14 * 86400
_REPLACED_WITHIN = 3600
_MOST_BYTES = 800_000
_CLOCKS_DIFFER_BY = 2.0


class Past(Struct, frozen=True, omit_defaults=True):
    """Stored in a ConfigMap, so its fields are only ever added to, with defaults."""

    lineage: str
    at: float
    submitted_at: float
    attempts: int
    preemptions: int = 0
    losses: int = 0
    lost_at: float = 0
    saving: CheckpointStats = NO_CHECKPOINTS
    reclaimed: bool = False

    def holds(self, members: Sequence[PodInfo]) -> bool:
        """Whether these are a controller's replacements for idle pods, which nobody has woken."""
        return (
            self.reclaimed
            and min(member.born_at for member in members) < self.at + _REPLACED_WITHIN
            and not any(member.snoozed_until > self.at for member in members)
        )


def _source(member: PodInfo) -> str:
    """A gang leaves one past, and any other pod its own."""
    record = member.sealed
    return record.lineage if record.core and record.lineage else member.pod.metadata.uid


class RestartHistory:
    def __init__(self, stored: str = "") -> None:
        self._pasts: dict[str, Past] = {}
        self._by_lineage: dict[str, dict[str, PodInfo | None]] = {}
        self._heirs: dict[PodInfo, str] = {}
        self.version = 0
        for source, past in msgspec.json.decode(stored or "{}", type=dict[str, Past]).items():
            self._put(source, past)

    def encode(self, now: float) -> str:
        """The oldest are dropped, so that the whole fits in one object."""
        for source, past in list(self._pasts.items()):
            held = past.reclaimed and self._by_lineage[past.lineage][source]
            if now - past.at > _KEPT_FOR and not held:
                self._drop(source)
        while len(encoded := msgspec.json.encode(self._pasts)) > _MOST_BYTES:
            for source in list(self._pasts)[: len(self._pasts) // 10 + 1]:
                self._drop(source)
        return encoded.decode()

    def leave(self, member: PodInfo, now: float, *, rejected: bool = False) -> None:
        """A pod has been given notice, or its kubelet has `rejected` it."""
        record = member.sealed
        if record.lineage is None or not record.traits.requeue or not member.pod.spec.node_name:
            return
        reason = record.stopping.reason if record.stopping else None
        if isinstance(reason, TimeLimitReached):
            return  # It has had its turn, so its replacement joins the back of the queue.
        past = Past(
            record.lineage,
            at=record.started_at if rejected else now,
            submitted_at=now if isinstance(reason, Reclaimed) else record.submitted_at,
            reclaimed=isinstance(reason, Reclaimed),
            attempts=record.attempt,
            preemptions=record.preemptions + isinstance(reason, Preempted),
            losses=record.losses + 1 if rejected else 0,
            lost_at=now if rejected else 0,
            saving=record.saving if rejected else record.saving.with_outcome(None),
        )
        self._put(_source(member), past)

    def note_outcome(self, member: PodInfo, at_notice: NoticeOutcome) -> None:
        """A pod that was given notice has ended. A gang has done as well as its worst pod."""
        if past := self._pasts.get(source := _source(member)):
            own, so_far = member.sealed.saving, past.saving
            saving = own if (own.at or 0) >= (so_far.at or 0) else so_far
            saving = saving.with_outcome(worst([at_notice, so_far.at_notice]))
            self._pasts[source] = replace(past, saving=saving)
            self.version += 1

    def heirs_of(self, member: PodInfo) -> list[PodInfo]:
        heir = self._by_lineage.get(member.sealed.lineage or "", {}).get(_source(member))
        return [heir] if heir else []

    def take_back(self, member: PodInfo) -> None:
        self._drop(_source(member))

    def of_gang(self, lineage: str) -> Past | None:
        return self._pasts.get(lineage)

    def inherit(self, member: PodInfo) -> Past | None:
        lineage = member.workload.owner_key if member.workload else None
        if member not in self._heirs:
            left = self._by_lineage.get(lineage or "", {})
            for source, heir in left.items():
                if heir is None and member.born_at >= self._pasts[source].at - _CLOCKS_DIFFER_BY:
                    left[source], self._heirs[member] = member, source
                    break
        return self._pasts[self._heirs[member]] if member in self._heirs else None

    def release(self, member: PodInfo) -> None:
        """An heir has gone without running."""
        lineage = member.lineage(core=True) if not member.pod.spec.node_name else None
        left = self._pasts.get(source := self._heirs.get(member) or lineage or "")
        if left and left.reclaimed:
            self._drop(source)  # Its owner has deleted it, so the next pod is meant to run.
        elif source := self._heirs.pop(member, ""):
            self._by_lineage[self._pasts[source].lineage][source] = None

    def settle(self, member: PodInfo) -> None:
        """A pod has been bound, and its own record carries on the past."""
        record = member.record
        past = self._pasts.get(record.lineage or "") if record and record.core else None
        if member in self._heirs:
            self._drop(self._heirs[member])
        elif record and past and past.at < record.started_at:
            self._drop(past.lineage)

    def _put(self, source: str, past: Past) -> None:
        self._drop(source)
        self._pasts[source] = past
        self._by_lineage.setdefault(past.lineage, {})[source] = None
        self.version += 1

    def _drop(self, source: str) -> None:
        if past := self._pasts.pop(source, None):
            left = self._by_lineage[past.lineage]
            if heir := left.pop(source):
                del self._heirs[heir]
            if not left:
                del self._by_lineage[past.lineage]
            self.version += 1
