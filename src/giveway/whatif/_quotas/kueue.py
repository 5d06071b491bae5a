"""Kueue's ClusterQueues as teams, and its cohorts as their parents."""

from collections import defaultdict
from typing import Any

from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES, model_of
from giveway._sources.files.documents import dig, list_at
from giveway.whatif._quotas.amounts import Object, amount, name_of, word_at
from giveway.whatif._quotas.draft import Draft, by_model, check_size

_GROUP = "kueue.x-k8s.io"
_CARRIED = ("cohort", "cohortName", "parent", "parentName", "resourceGroups", "fairSharing")
_NAME_LABEL = "kubernetes.io/metadata.name"


def take_kueue(objects: dict[str, list[Object]], draft: Draft) -> None:
    if not (queues := objects[f"clusterqueues.{_GROUP}"]):
        return
    draft.sources.append("Kueue's ClusterQueues")
    check_size(teams=len(queues) + len(objects[f"cohorts.{_GROUP}"]))
    flavors = objects[f"resourceflavors.{_GROUP}"]
    models = {name_of(each): _model_of(each) for each in flavors}
    cohorts = objects[f"cohorts.{_GROUP}"]
    used = {flavor for each in (*queues, *cohorts) for flavor, _ in _gpu_quotas(each, draft)}
    if not all(map(models.get, used)):
        models = {}
        if len(used) > 1:
            what = "quota by flavor, since not every ResourceFlavor here names a GPU model; summed"
            draft.drop(what, ", ".join(sorted(used)))
    models = {flavor: model for flavor, model in models.items() if flavor in used}
    teams = {name_of(queue): _team(queue, models, draft) for queue in queues}
    for queue in queues:
        teams[name_of(queue)]["namespaces"] = _namespaces(queue, objects, draft) or None
    parents = {name_of(cohort): _team(cohort, models, draft) for cohort in cohorts}
    for name in filter(None, [team["parent"] for team in (*teams.values(), *parents.values())]):
        parents.setdefault(name, {"parent": None})
    # A cohort may have the name of a queue.
    names = {name: f"{name}-cohort" if name in teams else name for name in parents}
    for team in (*teams.values(), *parents.values()):
        team["parent"] = names.get(team["parent"])
    everyone = {names[name]: team for name, team in parents.items()} | teams
    roots = [name for name, team in everyone.items() if not team["parent"]]
    for root in roots:
        _settle(root, everyone)
        team = everyone[root]
        team["limit"] = dict.fromkeys(models.values(), 0.0) | team["guarantee"]
        team["lending_limit"] = 0 if len(roots) > 1 else None
    draft.teams |= {name: _finished(team) for name, team in everyone.items()}
    draft.remarks.append(
        "As in Kueue, nothing is borrowed or lent outside a cohort. To share more, remove limit "
        "and lending_limit from the teams that have no parent."
    )
    for each in objects[f"workloadpriorityclasss.{_GROUP}"]:
        draft.drop("a WorkloadPriorityClass, for which pods need a tier", name_of(each))


def _model_of(flavor: Object) -> str:
    labels = dig(flavor, "spec", "nodeLabels")
    keys = labels if isinstance(labels, dict) else ()
    return model_of({key: word_at(labels, key) or "" for key in keys})


def _gpu_quotas(raw: Object, draft: Draft) -> list[tuple[str, Object]]:
    found = []
    for group in list_at(raw, "spec", "resourceGroups"):
        for flavor in list_at(group, "flavors"):
            for resource in list_at(flavor, "resources"):
                if dig(resource, "name") in WHOLE_GPU_RESOURCES:
                    found.append((str(dig(flavor, "name")), resource))
                else:
                    draft.drop(f"the quota of {dig(resource, 'name')}", name_of(raw))
    return found


def _team(raw: Object, models: dict[str, str], draft: Draft) -> dict[str, Any]:
    spec, quotas = raw.get("spec"), _gpu_quotas(raw, draft)
    draft.drop_others(spec, (*_CARRIED, "namespaceSelector"), name_of(raw), "spec.")
    amounts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for flavor, quota in quotas:
        model, nominal = models.get(flavor, ""), amount(quota.get("nominalQuota", 0))
        amounts["guarantee"][model] += nominal
        amounts["borrows"][model] += _or(quota.get("borrowingLimit"), float("inf"))
        amounts["lending_limit"][model] += _or(quota.get("lendingLimit"), nominal)
    if raw["kind"] == "ClusterQueue":
        # A queue may use only the flavors that it lists.
        amounts["borrows"] = dict.fromkeys(models.values() or [""], 0.0) | amounts["borrows"]
    lends_less = any(quota.get("lendingLimit") is not None for _, quota in quotas)
    weight = _or(dig(spec, "fairSharing", "weight"), 1)
    if not weight:
        draft.drop("a fair-sharing weight of 0, which is 0.001 here", name_of(raw))
    return {
        "parent": next(filter(None, (word_at(spec, key) for key in _CARRIED[:4])), None),
        "guarantee": amounts["guarantee"],
        "borrows": amounts["borrows"],
        "lending_limit": by_model(amounts["lending_limit"]) if lends_less else None,
        "weight": None if weight == 1 else weight or 0.001,
    }


def _or(raw: Any, otherwise: float) -> float:
    return otherwise if raw is None else amount(raw)


def _settle(name: str, teams: dict[str, dict[str, Any]]) -> dict[str, float]:
    """A cohort's own quota comes on top of its members'."""
    total = defaultdict(float, teams[name].get("guarantee", {}))
    for child in [child for child, team in teams.items() if team["parent"] == name]:
        for model, gpus in _settle(child, teams).items():
            total[model] += gpus
    teams[name]["guarantee"] = dict(total)
    return total


def _finished(team: dict[str, Any]) -> dict[str, Any]:
    guarantee, borrows = team.get("guarantee", {}), team.pop("borrows", {})
    most = {m: guarantee.get(m, 0) + more for m, more in borrows.items() if more < float("inf")}
    limit = team.get("limit", most or None)
    return team | {
        "guarantee": by_model(guarantee),
        "limit": None if limit is None else by_model(limit),
    }


def _namespaces(queue: Object, objects: dict[str, list[Object]], draft: Draft) -> list[str]:
    name, selector = name_of(queue), dig(queue, "spec", "namespaceSelector")
    local = objects[f"localqueues.{_GROUP}"]
    spaces = [
        dig(q, "metadata", "namespace") for q in local if dig(q, "spec", "clusterQueue") == name
    ]
    if not any(spaces):
        spaces = [dig(selector, "matchLabels", _NAME_LABEL)]
        for each in list_at(selector, "matchExpressions"):
            if (dig(each, "key"), dig(each, "operator")) == (_NAME_LABEL, "In"):
                spaces += list_at(each, "values")
    if not any(spaces):
        draft.drop("who may use it, since no LocalQueue here points to it; set namespaces", name)
    return sorted(set(map(str, filter(None, spaces))))
