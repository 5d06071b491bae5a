"""This module makes disruption budgets, whose status the real controller keeps."""

from tests.drivers.kubernetes.harness.client import path_of
from tests.support import eventually


def budget(cluster, allowed, name="budget", **labels):
    """Allow so many disruptions of the pods with these labels. Return a way to change that."""
    body = {"spec": {"minAvailable": 0, "selector": {"matchLabels": labels}}}
    cluster.create("poddisruptionbudgets", body | {"metadata": {"name": name}})
    path = path_of("poddisruptionbudgets", cluster.namespace(), name)
    healthy = eventually(lambda: cluster.api.get(path)["status"]["currentHealthy"])

    def allow(count):
        meta = cluster.api.patch(path, {"spec": {"minAvailable": healthy - count}})["metadata"]
        eventually(
            lambda: cluster.api.get(path)["status"]["observedGeneration"] == meta["generation"]
        )

    allow(allowed)
    return allow
