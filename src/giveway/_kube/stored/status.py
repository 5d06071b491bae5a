"""This module names what the leader publishes in a cluster, and commands read back."""

import os
import re
import socket
import zlib

from msgspec import Struct

from giveway._protocol.status import DeadlineVerdict, LikeJobsStatus

LEASE = "giveway"
# Keys of the status ConfigMap.
REPORT = "status.json"
START_ESTIMATES = "outlooks.json"
MEANS = "means"
CURRENT_CONDITIONS = "conditions.json"
"""This lists checksums of the pods' conditions that give the same reason as the status does.

A condition is not written again when only a count in it changes. For these, a client may show the
status's text instead, which has the present counts.
"""

# A pod's condition may add these to the reason that the status has.
SERVICES_ARE_EXEMPT = (
    "; serving pods that name no tier are spared, as far as the policy's preempt_serving says"
)
NODES_WOULD_NOT_HELP = "; more nodes would not help, as its team's limit would still stop it"

_UID_DIGITS = 13


class StartEstimates(Struct):
    """This holds each waiting job's place in the queue and its estimated start.

    `of` is keyed by a job's id, or by the start of a pod's uid.
    """

    waiting: int = 0
    of: dict[str, tuple[int, int | None]] = {}
    rough_from: int | None = None
    """The place from which on the starts are only rough."""
    like_jobs: list[tuple[LikeJobsStatus, list[int]]] = []
    """Each range that is given, with the places of the jobs that it is given for."""
    deadlines: list[tuple[DeadlineVerdict, list[int]]] = []
    """The same for the verdicts on deadlines."""


def key_of(pod_uid: str) -> str:
    return pod_uid[:_UID_DIGITS]


def checksum_of_condition(job_id: str, message: str) -> int:
    return zlib.crc32(f"{job_id} {message}".encode())


def lease_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


def new_identity() -> str:
    """Return a name for this process to hold the Lease by."""
    return f"{socket.gethostname()}_{os.urandom(4).hex()}"


def is_our_identity(holder: str) -> bool:
    """After a hand-back the holder is a kube-scheduler, whose name ends in a whole UUID."""
    return re.fullmatch(r".*_[0-9a-f]{8}", holder) is not None
