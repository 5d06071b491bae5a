"""This module holds what the readers of kube-state-metrics' series share."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

GPU_RESOURCES = "nvidia_com_gpu|nvidia_com_gpu_shared|amd_com_gpu|nvidia_com_mig_.*"
NO_DRA = "These series do not show DRA's GPUs, but a list saved with kubectl does."


class PodKey(NamedTuple):
    """This identifies a pod, even among pods that had the same name."""

    namespace: str
    name: str
    uid: str


@dataclass
class PodSeries:
    """This is what the series say of one pod."""

    requests: dict[tuple[str, str], float] = field(default_factory=dict)
    """By container and resource."""
    labels: dict[str, str] = field(default_factory=dict)
    """The labels of its series, in Prometheus' spelling."""
    times: dict[str, float] = field(default_factory=dict)
    """By what happened then, such as "created" or "first_seen"."""

    def totals(self) -> Counter[str]:
        """Return what all of its containers request, by resource."""
        totals: Counter[str] = Counter()
        for (_, resource), amount in self.requests.items():
            totals.update({resource: amount})
        return totals

    def label(self, key: str) -> str:
        """Return the value of one of the pod's Kubernetes labels."""
        return self.labels.get(as_prometheus_label(key), "")

    def label_or_annotation(self, key: str) -> str:
        annotation = as_prometheus_label(key).replace("label_", "annotation_", 1)
        return self.labels.get(annotation) or self.label(key)


def as_prometheus_label(key: str) -> str:
    return "label_" + re.sub(r"\W", "_", key)


def own_label(labels: dict[str, str], name: str) -> str:
    """Return the label of the object that a series describes, and not that of the exporter."""
    return labels.get(f"exported_{name}") or labels.get(name, "")
