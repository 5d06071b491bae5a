"""The job that a pod is a part of, whichever scheduler has it, and even if its owner is unread."""

import contextlib
from typing import NamedTuple

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.translate.attributes import is_notebook
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.workloads import gang_keys, plain
from giveway._kube.translate.workloads.find import workload_of
from giveway._kube.translate.workloads.workload import gang_id

# Where the object that has a gang's size was not saved, these still name the gang.
GANG_LABELS = {
    "jobset.sigs.k8s.io/jobset-name": "jobset",
    "training.kubeflow.org/job-name": "job",
    "leaderworkerset.sigs.k8s.io/group-key": "group",
    "scheduling.k8s.io/group-name": "podgroup",
    "scheduling.volcano.sh/group-name": "podgroup",
    "scheduling.x-k8s.io/pod-group": "podgroup",
    "pod-group-name": "podgroup",
}
_NOTEBOOK_WORDS = ("jupyter", "notebook", "code-server")


class Ownership(NamedTuple):
    """`job` is its gang's name, or its own. A gang's `least` is None if it is not known."""

    job: str
    min_size: int | None
    keys: dict[str, str]
    interactive: bool
    serving: bool


def ownership_of(pod: Pod, lookup: Lister) -> Ownership:
    workload, keys = plain.adapt(pod, lookup), pod.metadata.keys
    job, least, is_read = pod.id, None, False
    with contextlib.suppress(NotSchedulable):
        workload, is_read = workload_of(pod, lookup), True
    keys, gang = workload.keys | keys, workload.gang
    if not is_read:
        with contextlib.suppress(NotSchedulable):
            gang = (
                gang_keys.own_gang(pod, keys, lookup)
                if keys.get(gang_keys.GANG) != "false"
                else None
            )
            gang = gang or gang_keys.others_gang(pod, keys, lookup).gang
    owner = pod.metadata.controller
    if gang:
        job, least = (
            gang.id,
            sum(role.count for role in gang.roles.values() if not role.deferred_template),
        )
    elif not is_read and (key := next((key for key in GANG_LABELS if keys.get(key)), None)):
        job = gang_id(pod, GANG_LABELS[key], keys[key])
    elif owner and keys.get(gang_keys.GANG) == "true":
        job = gang_id(pod, owner.kind.lower(), owner.name)
    interactive = (
        keys.get(f"{PREFIX}interactive") == "true"
        or is_notebook(keys)
        or any(word in pod.metadata.name for word in _NOTEBOOK_WORDS)
    )
    serving = workload.serving or keys.get(f"{PREFIX}serving") == "true"
    return Ownership(job, least, keys, interactive, serving)
