"""This module finds the job that any scheduler's pod is part of, for audits and histories.

Unlike the scheduler, it cannot wait for a missing owner, so it makes do with the pod's own labels.
"""

import contextlib
from typing import NamedTuple

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.translate.attributes import is_notebook
from giveway._kube.translate.keys import PREFIX, Keys
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.workloads import gang_keys, plain
from giveway._kube.translate.workloads.find import workload_of
from giveway._kube.translate.workloads.workload import Gang, gang_id

GANG_LABELS = {
    "jobset.sigs.k8s.io/jobset-name": "jobset",
    "training.kubeflow.org/job-name": "job",
    "leaderworkerset.sigs.k8s.io/group-key": "group",
    "scheduling.k8s.io/group-name": "podgroup",
    "scheduling.volcano.sh/group-name": "podgroup",
    "scheduling.x-k8s.io/pod-group": "podgroup",
    "pod-group-name": "podgroup",
}
"""Labels that name a gang even if the object with its size was not saved, and the gang's kind."""

_NOTEBOOK_WORDS = ("jupyter", "notebook", "code-server")


class Ownership(NamedTuple):
    """This says which job a pod is part of, and what kind of work that is."""

    job: str
    """The id of its gang, or else its own."""
    min_size: int | None
    """How many pods its gang needs in order to start, if that is known."""
    keys: dict[str, str]
    interactive: bool
    serving: bool


def ownership_of(pod: Pod, lister: Lister) -> Ownership:
    try:
        workload = workload_of(pod, lister)
    except NotSchedulable:
        workload = plain.adapt(pod, lister)
        keys = pod.metadata.keys
        gang = _gang_in_keys(pod, keys, lister)
        job = _gang_id_in_labels(pod, keys)
    else:
        keys = workload.keys | pod.metadata.keys
        gang = workload.gang
        job = None

    min_size = None
    owner = pod.metadata.controller
    if gang:
        job = gang.id
        min_size = sum(role.count for role in gang.roles.values() if not role.deferred_template)
    elif job is None and owner and keys.get(gang_keys.GANG) == "true":
        job = gang_id(pod, owner.kind.lower(), owner.name)

    interactive = (
        keys.get(f"{PREFIX}interactive") == "true"
        or is_notebook(keys)
        or any(word in pod.metadata.name for word in _NOTEBOOK_WORDS)
    )
    serving = workload.serving or keys.get(f"{PREFIX}serving") == "true"
    return Ownership(job or pod.id, min_size, keys, interactive, serving)


def _gang_in_keys(pod: Pod, keys: Keys, lister: Lister) -> Gang | None:
    with contextlib.suppress(NotSchedulable):
        gang = None
        if keys.get(gang_keys.GANG) != "false":
            gang = gang_keys.giveway_gang(pod, keys, lister)
        return gang or gang_keys.foreign_declaration(pod, keys, lister).gang
    return None


def _gang_id_in_labels(pod: Pod, keys: Keys) -> str | None:
    for key, kind in GANG_LABELS.items():
        if keys.get(key):
            return gang_id(pod, kind, keys[key])
    return None
