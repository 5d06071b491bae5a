"""This module turns the Queues of KAI Scheduler, or of Run:ai, into teams."""

from giveway._sources.files.documents import dig
from giveway.whatif._quotas.draft import NO_NAMESPACES, Draft, Settings, cap_guarantee
from giveway.whatif._quotas.manifests import Manifest, Manifests, name_at, parse_amount

_UNLIMITED = -1
_CARRIED_KEYS = ("resources", "parentQueue", "displayName")


def add_kai(manifests: Manifests, draft: Draft) -> None:
    queues = manifests.of_kind("Queue", "scheduling.run.ai")
    if not queues:
        return
    draft.sources.append("KAI's Queues")
    draft.comments.append(NO_NAMESPACES)
    for queue in queues:
        draft.teams[queue.name] = _team_of(queue, draft)


def _team_of(queue: Manifest, draft: Draft) -> Settings:
    quota = _setting(queue, "gpu", "quota")
    limit = _setting(queue, "gpu", "limit")
    weight = _setting(queue, "gpu", "overQuotaWeight")
    draft.drop_other_keys(queue.spec, _CARRIED_KEYS, queue.name, prefix="spec.")
    for resource in ("cpu", "memory"):
        if _setting(queue, resource, "quota"):
            draft.drop(f"the guarantee of {resource}", queue.name)
    # KAI counts in thousandths of a CPU, and in megabytes.
    cpus = (_setting(queue, "cpu", "limit") or 0) / 1000 or None
    memory = (_setting(queue, "memory", "limit") or 0) * 10**6 or None

    if quota is None:
        draft.drop("a quota of -1, since no team can be guaranteed everything", queue.name)
        limit = limit or None
    elif not weight or limit == 0:
        # It gets nothing beyond its quota.
        limit = min(quota, limit) if limit else quota
    guarantee = cap_guarantee(quota or 0, limit or None, queue.name, draft)
    return {
        "parent": name_at(queue.spec, "parentQueue"),
        "guarantee": guarantee or None,
        "limit": limit,
        "weight": weight if weight not in (0, 1) else None,
        **draft.limits_on(queue.name, cpus=cpus, memory=memory),
    }


def _setting(queue: Manifest, resource: str, key: str) -> float | None:
    """Return a queue's setting for a resource: 0 if it is absent, and None if it is unlimited."""
    value = dig(queue.spec, "resources", resource, key)
    if value in (_UNLIMITED, str(_UNLIMITED)):
        return None
    return parse_amount(value or 0)
