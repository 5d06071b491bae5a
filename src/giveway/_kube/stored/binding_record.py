"""What was decided about a bound pod, kept on the pod and sealed against its owner.

A record is read by later versions, so its fields are only ever added to, with defaults.
"""

import hmac
import json

import msgspec
from msgspec import Struct

from giveway._kube.translate.attributes import JobAttributes
from giveway._kube.translate.keys import PREFIX
from giveway._model.checkpoints import NO_CHECKPOINTS, CheckpointStats
from giveway._model.events import Stopping

RECORD, NOTICE, ATTEMPT = (f"{PREFIX}{name}" for name in ("record", "notice", "attempt"))
REPORT_TO = f"{PREFIX}report-to"

_AGAINST_SCALE_DOWN = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


class BindingRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `core` of a gang is what has to run together; `needs` is its size by role.

    `exit_within` caps the pod's termination grace period, if it is evicted. A pod that `reports`
    has been heard from, so its silence after notice means that it has not saved.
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


class Signer:
    """A pod that is older than the key, `made_at`, cannot be blamed for having no seal."""

    def __init__(self, key: bytes, made_at: float) -> None:
        self._key, self.made_at = key, made_at

    def _signature(self, uid: str, body: str) -> str:
        return hmac.digest(self._key, f"{uid} {body}".encode(), "sha256")[:16].hex()

    @property
    def cluster_id(self) -> str:
        """The same for every replica, whatever address it knows the cluster by."""
        return self._signature("", "cluster")[:12]

    def sign(self, uid: str, record: BindingRecord) -> str:
        body = msgspec.json.encode(record).decode()
        return f"{body} {self._signature(uid, body)}"

    def verify(self, uid: str, sealed: str) -> BindingRecord | None:
        body, _, signature = sealed.rpartition(" ")
        genuine = hmac.compare_digest(signature.encode(), self._signature(uid, body).encode())
        return peek(sealed) if genuine else None


def peek(sealed: str) -> BindingRecord | None:
    """What a record says, whether or not it is genuine."""
    try:
        return msgspec.json.decode(sealed.rpartition(" ")[0], type=BindingRecord)
    except (msgspec.MsgspecError, RecursionError):
        return None


def annotations_for(record: BindingRecord, sealed: str) -> dict[str, str]:
    annotations = {RECORD: sealed, ATTEMPT: str(record.attempt)}
    if record.protected or (record.core and sum(record.needs.values()) > 1):
        annotations |= _AGAINST_SCALE_DOWN
    if stopping := record.stopping:
        message = stopping.reason.describe(stopping.deadline)
        annotations[NOTICE] = json.dumps({"deadline": stopping.deadline, "message": message})
    return annotations
