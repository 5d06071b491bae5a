"""Teams' GPU quotas, from ResourceQuotas, Kueue's ClusterQueues or the policy."""

from collections import Counter
from collections.abc import Iterable, Iterator

from giveway._audit.fleet import Holder, Quota
from giveway._audit.objects import CLUSTER_QUEUES, QUOTAS, Flavor, Objects
from giveway._kube.objects.quantity import units
from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES
from giveway._model.resources import WHOLE, quota_total
from giveway._policy.admission import teams_of_namespace
from giveway._policy.schema import Policy


def _of_namespaces(objects: Objects) -> dict[str, tuple[int, int]]:
    """The tightest of each: what it has, and what it uses."""
    found: dict[str, tuple[int, int]] = {}
    for quota in objects.all(QUOTAS):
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
    def gpus(flavors: Iterable[Flavor]) -> int:
        amounts = (
            each
            for flavor in flavors
            for each in flavor.resources
            if each.name in WHOLE_GPU_RESOURCES
        )
        return sum(units(each.nominal_quota or each.total) for each in amounts) * WHOLE

    for queue in objects.all(CLUSTER_QUEUES):
        if not queue.status.pending_workloads:
            has = gpus(flavor for group in queue.spec.resource_groups for flavor in group.flavors)
            yield Quota(
                f"ClusterQueue {queue.metadata.name}", has, gpus(queue.status.flavors_usage)
            )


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
