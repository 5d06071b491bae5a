"""Teams' GPU quotas, from ResourceQuotas, Kueue's ClusterQueues or the policy."""

from collections import Counter
from collections.abc import Iterator

from giveway._audit.fleet import Holder, Quota
from giveway._audit.objects import Objects
from giveway._kube.objects.kueue import CLUSTER_QUEUES
from giveway._kube.objects.quantity import units
from giveway._kube.objects.quotas import RESOURCE_QUOTAS
from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES
from giveway._model.resources import WHOLE, quota_total
from giveway._policy.admission import teams_of_namespace
from giveway._policy.schema import Policy


def _of_namespaces(objects: Objects) -> dict[str, tuple[int, int]]:
    """The tightest of each: what it has, and what it uses."""
    found: dict[str, tuple[int, int]] = {}
    for quota in objects.all(RESOURCE_QUOTAS):
        for key in (f"requests.{name}" for name in WHOLE_GPU_RESOURCES):
            if key in quota.status.hard:
                has, uses = (
                    units(each.get(key, 0)) * WHOLE
                    for each in (quota.status.hard, quota.status.used)
                )
                other = found.get(quota.metadata.namespace, (has, uses))
                found[quota.metadata.namespace] = min(other, (has, uses), key=lambda q: q[0] - q[1])
    return found


def namespaces_with_quota(objects: Objects) -> dict[str, int]:
    """With what is left of it."""
    return {space: has - uses for space, (has, uses) in _of_namespaces(objects).items()}


def _of_kueue(objects: Objects) -> Iterator[Quota]:
    for queue in objects.all(CLUSTER_QUEUES):
        if queue.status.pending_workloads:
            continue
        nominal = sum(
            units(quota.nominal_quota)
            for _, quota in queue.spec.quotas()
            if quota.name in WHOLE_GPU_RESOURCES
        )
        used = sum(
            units(usage.total)
            for flavor in queue.status.flavors_usage
            for usage in flavor.resources
            if usage.name in WHOLE_GPU_RESOURCES
        )
        yield Quota(f"ClusterQueue {queue.metadata.name}", nominal * WHOLE, used * WHOLE)


def quotas_of(objects: Objects, policy: Policy, holders: list[Holder]) -> list[Quota]:
    found = [
        Quota(teams_of_namespace(policy, space)[0], *amounts)
        for space, amounts in _of_namespaces(objects).items()
    ]
    used = Counter[str]()
    for holder in holders:
        used[holder.team] += holder.gpus
    guarantees = (
        Quota(name, quota_total(policy.guarantee(name)), used[name])
        for name in policy.teams
        if not policy.children(name)
    )
    return [*found, *_of_kueue(objects)] or list(guarantees)
