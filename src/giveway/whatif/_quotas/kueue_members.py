"""This module works out which namespaces and LocalQueues may use each of Kueue's ClusterQueues.

A LocalQueue gives no right by itself, since anyone can point one at any ClusterQueue. Kueue admits
its workloads only if the ClusterQueue's `namespaceSelector` matches their namespace.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from giveway._kube.objects.kueue import GROUP, QuotaSpec
from giveway._kube.translate.constraints import requirements_of
from giveway._model.constraints import Op, Requirement
from giveway._sources.files.documents import dig
from giveway.whatif._quotas.draft import Draft
from giveway.whatif._quotas.manifests import Manifest, Manifests, name_at

_NAME_LABEL = "kubernetes.io/metadata.name"

_LabelsByNamespace = Mapping[str, Mapping[str, str]]


class Members(NamedTuple):
    """These are the namespaces that may use a ClusterQueue, and its LocalQueues in them."""

    namespaces: list[str]
    local_queues: list[str]
    """Each is written NAMESPACE/NAME."""


def members_of(
    cluster_queues: Mapping[str, QuotaSpec], manifests: Manifests, draft: Draft
) -> dict[str, Members]:
    local_queues = _local_queues(manifests, cluster_queues.keys(), draft)
    labels = {each.name: _labels_of(each) for each in manifests.of_kind("Namespace")}
    members = {}
    for name, spec in cluster_queues.items():
        selector = requirements_of(spec.namespace_selector)
        admitted = []
        for local_queue in sorted(local_queues[name]):
            if _is_admitted(local_queue, selector, labels, draft):
                admitted.append(local_queue)
        namespaces = {each.partition("/")[0] for each in admitted} or _named_in(selector)
        if not namespaces:
            draft.drop(
                "who may use a queue that no LocalQueue points to; set the team's namespaces", name
            )
        members[name] = Members(sorted(namespaces), admitted)
    return members


def _local_queues(
    manifests: Manifests, cluster_queues: Collection[str], draft: Draft
) -> dict[str, set[str]]:
    """Return the LocalQueues that point to each ClusterQueue."""
    found: dict[str, set[str]] = defaultdict(set)
    for queue in manifests.of_kind("LocalQueue", GROUP):
        namespace = dig(queue.raw, "metadata", "namespace")
        target = name_at(queue.spec, "clusterQueue")
        full_name = f"{namespace}/{queue.name}" if namespace else queue.name
        if namespace and target and target in cluster_queues:
            found[target].add(full_name)
            draft.drop_other_keys(queue.spec, ["clusterQueue"], full_name, "a LocalQueue's spec.")
        else:
            draft.drop("a LocalQueue whose namespace or ClusterQueue is missing", full_name)
    return found


def _labels_of(namespace: Manifest) -> dict[str, str]:
    labels = dig(namespace.raw, "metadata", "labels")
    return {key: name_at(labels, key) or "" for key in labels} if isinstance(labels, dict) else {}


def _is_admitted(
    local_queue: str, selector: Collection[Requirement], labels: _LabelsByNamespace, draft: Draft
) -> bool:
    """Say whether a selector matches a LocalQueue's namespace, as far as the files tell."""
    namespace = local_queue.partition("/")[0]
    known = {**labels.get(namespace, {}), _NAME_LABEL: namespace}
    testable = [each for each in selector if namespace in labels or each.key == _NAME_LABEL]
    if not all(each.matches(known.get(each.key)) for each in testable):
        draft.drop("a LocalQueue that its ClusterQueue's namespaceSelector shuts out", local_queue)
        return False
    if len(testable) < len(selector):
        draft.drop(
            "the test of a LocalQueue by its ClusterQueue's namespaceSelector; export the "
            "namespaces too, or it is let in",
            local_queue,
        )
    return True


def _named_in(selector: Collection[Requirement]) -> set[str]:
    """Return the namespaces that a selector lists by name, and does not rule out by name."""
    by_name = [each for each in selector if each.key == _NAME_LABEL]
    listed = {name for each in by_name if each.op is Op.IN for name in each.values if name}
    return {name for name in listed if all(each.matches(name) for each in by_name)}
