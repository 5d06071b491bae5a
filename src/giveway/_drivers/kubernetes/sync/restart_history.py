"""A stopped pod leaves its age and its progress to the pod that replaces it.

Kubernetes does not restart an evicted pod: its controller makes a new one. Without this, a
preempted job would go to the back of the queue, and its preemptions would never add up.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.stored.restart_record import RestartRecord, decode_records, encode_records
from giveway._model.checkpoints import NoticeOutcome, worst
from giveway._model.progress import JobProgress
from giveway._model.reasons import Cancelled, Reclaimed, Requeued, TimeLimitReached

_KEPT_FOR = 14 * 86400
_REPLACED_WITHIN = 3600
_MAX_BYTES = 800_000
_CLOCK_SKEW = 2.0


class RestartHistory:
    """This holds the restart records, and matches each with one replacement pod.

    A gang's core leaves one record, whose key is its owner key. Any other pod leaves its own, whose
    key is its uid.
    """

    def __init__(self, stored: str = "") -> None:
        self._records: dict[str, RestartRecord] = {}
        self._by_owner: dict[str, dict[str, PodInfo | None]] = {}
        """For each owner key, the keys of its records, each with the pod that has taken it."""
        self._by_owner_uid: dict[str, set[str]] = {}
        """For each owner that can be suspended, the keys of its records."""
        self._key_taken_by: dict[PodInfo, str] = {}
        self.version = 0
        """This rises whenever there is something new to store."""
        for key, record in decode_records(stored).items():
            self._put(key, record)

    def encode(self, now: float) -> str:
        """Return the text to store. The oldest records are dropped, so that it fits one object."""
        for key, record in list(self._records.items()):
            keeps_a_pod_waiting = record.reclaimed and self._by_owner[record.owner_key][key]
            if now - record.stopped_at > _KEPT_FOR and not keeps_a_pod_waiting:
                self._drop(key)
        while len(encoded := encode_records(self._records)) > _MAX_BYTES:
            oldest_tenth = list(self._records)[: len(self._records) // 10 + 1]
            for key in oldest_tenth:
                self._drop(key)
        return encoded.decode()

    def for_gang(self, owner_key: str) -> RestartRecord | None:
        return self._records.get(owner_key)

    def for_pod(self, info: PodInfo) -> RestartRecord | None:
        """Return the record of the pod that this one replaces, taking a free one if need be."""
        if info not in self._key_taken_by:
            takers = self._by_owner.get(info.owner_key(in_core=False) or "", {})
            for key, taker in takers.items():
                if taker is None and info.created_at >= self._records[key].stopped_at - _CLOCK_SKEW:
                    takers[key] = info
                    self._key_taken_by[info] = key
                    break
        return self._records[self._key_taken_by[info]] if info in self._key_taken_by else None

    def replacement_of(self, info: PodInfo) -> PodInfo | None:
        return self._by_owner.get(info.bound_record.owner_key or "", {}).get(_key_of(info))

    def note_stop(self, info: PodInfo, now: float, *, rejected: bool = False) -> None:
        """Leave a record for a pod that has been given notice, or that its kubelet `rejected`."""
        record = info.bound_record
        if record.owner_key is None or not record.attributes.requeue or not info.pod.spec.node_name:
            return
        reason = record.stopping.reason if record.stopping else None
        if isinstance(reason, TimeLimitReached) and not info.steering.at_limit:
            return  # It has had its turn, so its replacement joins the back of the queue.
        ran = 0 if rejected else max(0, round(now - record.started_at))
        progress = record.progress.after_requeue(reason, now, ran)
        if rejected:
            progress = progress.after_failed_nomination(now)
        else:
            # It did get its place, and what it does with this notice is not yet known.
            checkpoints = progress.checkpoints.with_outcome(None)
            progress = replace(progress, failed_nominations=0, checkpoints=checkpoints)
            progress = _with_time_saved(progress, record, now)
        reclaimed = isinstance(reason, Reclaimed)
        restart = RestartRecord(
            owner_key=record.owner_key,
            stopped_at=record.started_at if rejected else now,
            submitted_at=now if reclaimed else record.submitted_at,
            progress=progress,
            reclaimed=reclaimed,
            is_newcomer=isinstance(reason, TimeLimitReached | Cancelled | Requeued),
            owner_uid=info.owner.uid if info.owner else "",
            deadline_note=info.deadline_note,
        )
        self._drop_predecessor(record)
        self._put(_key_of(info), restart)

    def _drop_predecessor(self, record: BindingRecord) -> None:
        """A leader may have bound a pod, and died before it stored that its record was used up."""
        for key, taker in self._by_owner.get(record.owner_key or "", {}).items():
            restart = self._records[key]
            is_of_the_run_before = (
                restart.stopped_at < record.started_at
                and restart.progress.attempts == record.progress.attempts - 1
                and (restart.is_newcomer or restart.submitted_at == record.submitted_at)
            )
            if taker is None and is_of_the_run_before:
                self._drop(key)
                return

    def note_swept_along(self, info: PodInfo, now: float) -> None:
        """Leave the age of a waiting pod that goes only because its owner is suspended."""
        owner_key = info.owner_key(in_core=False)
        if owner_key and info not in self._key_taken_by:
            restart = RestartRecord(
                owner_key=owner_key,
                stopped_at=now,
                submitted_at=info.queued_at or info.created_at,
                is_newcomer=info.was_gated and info.queued_at is None,
                progress=JobProgress(),
                deadline_note=info.deadline_note,
            )
            self._put(info.pod.metadata.uid, restart)
            self._by_owner[owner_key][info.pod.metadata.uid] = info
            self._key_taken_by[info] = info.pod.metadata.uid

    def keeps_place_of(self, owner_uid: str) -> bool:
        """Say whether an owner was stopped for others' sake, and has yet to run again."""
        return not all(each.is_newcomer or each.reclaimed for each in self._of_owner(owner_uid))

    def attempts_of(self, owner_uid: str) -> int:
        """Return how many times an owner had started when it was last stopped."""
        return max((each.progress.attempts for each in self._of_owner(owner_uid)), default=0)

    def _of_owner(self, owner_uid: str) -> Iterator[RestartRecord]:
        return (self._records[key] for key in self._by_owner_uid.get(owner_uid, ()))

    def note_ended(self, owner_uid: str) -> None:
        """An owner that ends, even while preempted or idle, is a newcomer if it is resumed."""
        for key in self._by_owner_uid.get(owner_uid, ()):
            if not self._records[key].is_newcomer:
                self._records[key] = replace(self._records[key], is_newcomer=True, reclaimed=False)
                self.version += 1

    def note_stop_cancelled(self, info: PodInfo) -> None:
        self._drop(_key_of(info))

    def note_outcome(self, info: PodInfo, outcome: NoticeOutcome) -> None:
        """Add what a pod did with its notice. A gang has done as well as its worst pod."""
        key = _key_of(info)
        restart = self._records.get(key)
        if restart is None:
            return
        own = info.bound_record.progress.checkpoints
        so_far = restart.progress.checkpoints
        latest = own if (own.at or 0) >= (so_far.at or 0) else so_far
        checkpoints = latest.with_outcome(worst([outcome, so_far.at_notice]))
        progress = restart.progress.with_checkpoints(checkpoints)
        progress = _with_time_saved(progress, info.bound_record, restart.stopped_at)
        self._records[key] = replace(restart, progress=progress)
        self.version += 1

    def note_deadline(self, info: PodInfo) -> None:
        """Pass on what has been done about the deadline of a pod that is under notice already."""
        if info.record and info.record.stopping and (restart := self._records.get(_key_of(info))):
            self._records[_key_of(info)] = replace(restart, deadline_note=info.deadline_note)
            self.version += 1

    def note_bound(self, info: PodInfo) -> None:
        """Drop the record that a pod took, as its binding record carries the same from now on."""
        if info in self._key_taken_by:
            self._drop(self._key_taken_by[info])
        elif info.record and info.record.in_core:
            restart = self._records.get(info.record.owner_key or "")
            if restart and restart.stopped_at < info.record.started_at:
                self._drop(restart.owner_key)

    def note_deleted(self, info: PodInfo) -> None:
        """Free the record of a replacement that has gone without running, for the next one."""
        taken = self._key_taken_by.get(info)
        gang_key = None if info.pod.spec.node_name else info.owner_key(in_core=True)
        key = taken or gang_key or ""
        restart = self._records.get(key)
        if restart and restart.reclaimed:
            self._drop(key)  # Its owner has deleted it, so the next pod is meant to run.
        elif restart and taken:
            del self._key_taken_by[info]
            self._by_owner[restart.owner_key][taken] = None

    def _put(self, key: str, record: RestartRecord) -> None:
        self._drop(key)
        self._records[key] = record
        self._by_owner.setdefault(record.owner_key, {})[key] = None
        if record.owner_uid:
            self._by_owner_uid.setdefault(record.owner_uid, set()).add(key)
        self.version += 1

    def _drop(self, key: str) -> None:
        record = self._records.pop(key, None)
        if record is None:
            return
        if keys := self._by_owner_uid.get(record.owner_uid):
            keys.discard(key)
            if not keys:
                del self._by_owner_uid[record.owner_uid]
        takers = self._by_owner[record.owner_key]
        if taker := takers.pop(key):
            del self._key_taken_by[taker]
        if not takers:
            del self._by_owner[record.owner_key]
        self.version += 1


def would_idle_again(restart: RestartRecord | None, pods: Sequence[PodInfo]) -> bool:
    """Say whether these are a controller's replacements for idle pods, which nobody has woken."""
    return (
        restart is not None
        and restart.reclaimed
        and min(info.created_at for info in pods) < restart.stopped_at + _REPLACED_WITHIN
        and not any(info.snoozed_until > restart.stopped_at for info in pods)
    )


def _with_time_saved(
    progress: JobProgress, record: BindingRecord, stopped_at: float
) -> JobProgress:
    """Count what a stopped run has saved. This is done again once its outcome is known."""
    # A pod may have joined its gang late, so its own start need not be the run's.
    ran = max(0, progress.time_run - record.progress.time_run)
    reason = record.stopping.reason if record.stopping else None
    before = replace(progress, time_saved=record.progress.time_saved)
    after = before.after_saving(
        record.attributes.checkpointing, reason, stopped_at - ran, stopped_at
    )
    return replace(after, time_saved=round(after.time_saved))


def _key_of(info: PodInfo) -> str:
    record = info.bound_record
    return record.owner_key if record.in_core and record.owner_key else info.pod.metadata.uid
