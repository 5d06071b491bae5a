"""This is the status file in which shadow mode tells commands what it would do in a cluster."""

import hashlib
from typing import TypedDict

from giveway._kube.client.kubeconfig import ClusterConfig
from giveway._protocol.home import Home
from giveway._protocol.status import (
    DecisionStatus,
    SchedulerStatus,
    StartEstimateStatus,
    StatusFile,
)


class ShadowContents(TypedDict):
    """This is what shadow mode knows."""

    status: SchedulerStatus
    names: dict[str, list[str]]
    """The jobs' ids, by those of their pods and workloads."""
    decisions: dict[str, list[DecisionStatus]]
    outlooks: dict[str, StartEstimateStatus]
    """The places and estimates of the jobs that Giveway would keep waiting."""


class ShadowStatus(StatusFile, ShadowContents):
    """This is the whole file."""

    dashboard: str


def shadow_home(parent: Home, cluster: ClusterConfig) -> Home:
    """Return the state folder for one cluster, since a laptop may shadow several."""
    address = cluster.server.server.rstrip("/")
    return Home(parent.path / f"shadow-{hashlib.sha256(address.encode()).hexdigest()[:12]}")
