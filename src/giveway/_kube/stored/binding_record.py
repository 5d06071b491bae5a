"""The scheduler keeps what it decided about a bound pod in an annotation on that pod.

The pod's owner can edit annotations, so the record is signed.
"""

import hmac
import json

import msgspec
from msgspec import Struct

from giveway._kube.translate.attributes import JobAttributes
from giveway._kube.translate.keys import PREFIX
from giveway._model.checkpoints import NO_CHECKPOINTS, CheckpointStats
from giveway._model.events import Stopping
from giveway._model.progress import JobProgress

# The annotations that the scheduler writes on a pod.
RECORD = f"{PREFIX}record"
NOTICE = f"{PREFIX}notice"
ATTEMPT = f"{PREFIX}attempt"
REPORT_TO = f"{PREFIX}report-to"
QUEUED = f"{PREFIX}queued"
"""This says when a pod that had waited at a gate joined the queue. It is signed too."""

_AGAINST_SCALE_DOWN = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
WRITTEN_AT_BINDING = frozenset({RECORD, ATTEMPT, REPORT_TO, *_AGAINST_SCALE_DOWN})


class BindingRecord(Struct, frozen=True, kw_only=True):
    """This is all that a new leader needs to know of a running pod to adopt it."""

    attributes: JobAttributes
    """As they were when it started. Later changes to its labels cannot raise it."""
    submitted_at: float
    started_at: float
    progress: JobProgress = JobProgress(attempts=1)
    """Its job's history, which counts this attempt. The times of past waits are not stored."""
    protected: bool = False
    starving: bool = False
    owner_key: str | None = None
    """What it has in common with the pod that would replace it."""
    gang: str | None = None
    role: str = ""
    in_core: bool = False
    """Whether it is one of the pods of its gang that have to run together."""
    core_size: dict[str, int] = {}
    """How many pods of each role those are."""
    stopping: Stopping | None = None
    exit_within: float | None = None
    """This caps the pod's termination grace period, if it is evicted."""
    has_reported: bool = False
    """Whether it has been heard from. If so, silence after notice means that it has not saved."""
    saved_on_notice: bool = False
    requeue_request: str | None = None
    """The request to requeue that it started with, and so has answered."""
    changes: dict[str, str] = {}
    """The `new-` keys that its attributes take into account."""
    devices: tuple[str, ...] = ()
    """The ids of the devices that its claims were given."""
    claimed_gpus: int = 0
    """The thousandths of a GPU that it is charged for those. A shared claim is on one pod."""
    charged_since: float | None = None
    """When that amount last changed, if it has since the pod started."""
    shared_gpus: int = 0
    """The thousandths of a GPU that a device plugin's slices or replicas amount to."""


class StoredBindingRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This is the JSON form of a BindingRecord.

    Later versions read it, so its fields are never renamed, and are only added with defaults.
    """

    traits: JobAttributes
    submitted_at: float
    started_at: float
    attempt: int = 1
    preemptions: int = 0
    losses: int = 0
    protected: bool = False
    overdue: bool = False
    lineage: str | None = None
    gang: str | None = None
    role: str = ""
    core: bool = False
    needs: dict[str, int] = {}
    stopping: Stopping | None = None
    exit_within: float | None = None
    saving: CheckpointStats = NO_CHECKPOINTS
    reports: bool = False
    saved_on_notice: bool = False
    time_run: float = 0
    time_saved: float = 0
    time_outs: int = 0
    requeue_request: str | None = None
    changes: dict[str, str] = {}
    devices: tuple[str, ...] = ()
    claimed_gpus: int = 0
    charged_since: float | None = None
    shared_gpus: int = 0

    @classmethod
    def from_record(cls, record: BindingRecord) -> "StoredBindingRecord":
        return cls(
            traits=record.attributes,
            submitted_at=record.submitted_at,
            started_at=record.started_at,
            attempt=record.progress.attempts,
            preemptions=record.progress.preemptions,
            losses=record.progress.failed_nominations,
            protected=record.protected,
            overdue=record.starving,
            lineage=record.owner_key,
            gang=record.gang,
            role=record.role,
            core=record.in_core,
            needs=record.core_size,
            stopping=record.stopping,
            exit_within=record.exit_within,
            saving=record.progress.checkpoints,
            time_run=record.progress.time_run,
            time_saved=record.progress.time_saved,
            time_outs=record.progress.time_outs,
            requeue_request=record.requeue_request,
            changes=record.changes,
            devices=record.devices,
            claimed_gpus=record.claimed_gpus,
            charged_since=record.charged_since,
            shared_gpus=record.shared_gpus,
            reports=record.has_reported,
            saved_on_notice=record.saved_on_notice,
        )

    def to_record(self) -> BindingRecord:
        progress = JobProgress(
            attempts=self.attempt,
            preemptions=self.preemptions,
            failed_nominations=self.losses,
            time_run=self.time_run,
            time_saved=self.time_saved,
            time_outs=self.time_outs,
            checkpoints=self.saving,
        )
        return BindingRecord(
            attributes=self.traits,
            submitted_at=self.submitted_at,
            started_at=self.started_at,
            progress=progress,
            protected=self.protected,
            starving=self.overdue,
            owner_key=self.lineage,
            gang=self.gang,
            role=self.role,
            in_core=self.core,
            core_size=self.needs,
            stopping=self.stopping,
            exit_within=self.exit_within,
            requeue_request=self.requeue_request,
            changes=self.changes,
            devices=self.devices,
            claimed_gpus=self.claimed_gpus,
            charged_since=self.charged_since,
            shared_gpus=self.shared_gpus,
            has_reported=self.reports,
            saved_on_notice=self.saved_on_notice,
        )


class Signer:
    """A signer signs records with the cluster's secret key, each for one object's uid."""

    def __init__(self, key: bytes, made_at: float) -> None:
        self._key = key
        self.made_at = made_at
        """When the key was made. An older pod cannot be blamed for having no signed record."""

    @property
    def cluster_id(self) -> str:
        """The same for every replica, whatever address it knows the cluster by."""
        return self._signature("", "cluster")[:12]

    def sign(self, uid: str, record: BindingRecord) -> str:
        body = msgspec.json.encode(StoredBindingRecord.from_record(record)).decode()
        return self.sign_text(uid, body)

    def sign_text(self, uid: str, body: str) -> str:
        return f"{body} {self._signature(uid, body)}"

    def verify(self, uid: str, signed: str) -> BindingRecord | None:
        """Return the record, or None unless it was signed with this key for this pod."""
        return peek(signed) if self.verify_text(uid, signed) else None

    def verify_text(self, uid: str, signed: str) -> str | None:
        body, _, signature = signed.rpartition(" ")
        genuine = hmac.compare_digest(signature.encode(), self._signature(uid, body).encode())
        return body if genuine else None

    def _signature(self, uid: str, body: str) -> str:
        return hmac.digest(self._key, f"{uid} {body}".encode(), "sha256")[:16].hex()


def peek(signed: str) -> BindingRecord | None:
    """Return what a record says, whether or not it is genuine."""
    body, _, _ = signed.rpartition(" ")
    try:
        return msgspec.json.decode(body, type=StoredBindingRecord).to_record()
    except (msgspec.MsgspecError, RecursionError):
        return None


def annotations_for(record: BindingRecord, signed: str) -> dict[str, str]:
    """Return the annotations that a pod with this record should have."""
    annotations = {RECORD: signed, ATTEMPT: str(record.progress.attempts)}
    if record.protected or (record.in_core and sum(record.core_size.values()) > 1):
        annotations |= _AGAINST_SCALE_DOWN
    if stopping := record.stopping:
        message = stopping.reason.describe(stopping.deadline)
        annotations[NOTICE] = json.dumps({"deadline": stopping.deadline, "message": message})
    return annotations
