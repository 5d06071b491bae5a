"""Volcano's and KAI's Queues as teams."""

from typing import Any

from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES
from giveway._sources.files.documents import dig
from giveway.whatif._quotas.amounts import Object, amount, name_of, word_at
from giveway.whatif._quotas.draft import Draft

_NO_NAMESPACES = "Queues name no namespaces. Give each team those whose pods may choose it."


def take_volcano(objects: dict[str, list[Object]], draft: Draft) -> None:
    if queues := objects["queues.scheduling.volcano.sh"]:
        draft.sources.append("Volcano's Queues")
        draft.remarks.append(_NO_NAMESPACES)
        draft.teams |= {name_of(q): _of_volcano(q, draft) for q in queues if name_of(q) != "root"}


def _of_volcano(queue: Object, draft: Draft) -> dict[str, Any]:
    name, spec = name_of(queue), queue.get("spec")

    def gpus(*keys: str) -> float | None:
        stated = dig(spec, *keys)
        draft.drop_others(stated, WHOLE_GPU_RESOURCES, name, f"spec.{'.'.join(keys)}.")
        found = [
            amount(each) for card in WHOLE_GPU_RESOURCES if (each := dig(stated, card)) is not None
        ]
        return sum(found) if found else None

    # What Volcano calls a guarantee is never lent. What it calls deserved is lent and taken back.
    reserved, deserved, limit = gpus("guarantee", "resource"), gpus("deserved"), gpus("capability")
    guarantee = _within(limit, max(reserved or 0, deserved or 0), name, draft)
    carried = ("guarantee", "deserved", "capability", "weight", "parent", "reclaimable")
    draft.drop_others(spec, carried, name, "spec.")
    if dig(spec, "reclaimable") is False:
        draft.drop("reclaimable: false, since what is borrowed is always given back", name)
    weight = amount(dig(spec, "weight") or 1)
    return {
        "parent": None if dig(spec, "parent") == "root" else word_at(spec, "parent"),
        "guarantee": guarantee or None,
        "limit": limit,
        "lending_limit": max(0, guarantee - reserved) if reserved and guarantee else None,
        "weight": None if weight == 1 else weight,
    }


def take_kai(objects: dict[str, list[Object]], draft: Draft) -> None:
    if queues := objects["queues.scheduling.run.ai"]:
        draft.sources.append("KAI's Queues")
        draft.remarks.append(_NO_NAMESPACES)
        draft.teams |= {name_of(queue): _of_kai(queue, draft) for queue in queues}


def _of_kai(queue: Object, draft: Draft) -> dict[str, Any]:
    name, spec = name_of(queue), queue.get("spec")
    quota, limit, weight = (
        None
        if (stated := dig(spec, "resources", "gpu", key)) in (-1, "-1")
        else amount(stated or 0)
        for key in ("quota", "limit", "overQuotaWeight")
    )
    draft.drop_others(spec, ("resources", "parentQueue", "displayName"), name, "spec.")
    for other in ("cpu", "memory"):
        if any((dig(spec, "resources", other, key) or -1) != -1 for key in ("quota", "limit")):
            draft.drop(f"the quota of {other}", name)
    if quota is None:
        draft.drop("a quota of -1, since nobody can be guaranteed everything", name)
    elif not weight or limit == 0:
        limit = quota if limit in (None, 0) else min(quota, limit or 0)
    return {
        "parent": word_at(spec, "parentQueue"),
        "guarantee": _within(limit or None, quota or 0, name, draft) or None,
        "limit": (limit or None) if quota is None else limit,
        "weight": None if weight == 1 else weight or None,
    }


def _within(limit: float | None, guarantee: float, name: str, draft: Draft) -> float:
    if limit is not None and guarantee > limit:
        draft.drop("the part of the guarantee that is above the limit", name)
        return limit
    return guarantee
