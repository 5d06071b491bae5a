"""This module finds a pod's claims, and works out what they add to the pod's task."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.devices.claim_cache import NEEDED, ClaimCache
from giveway._drivers.kubernetes.sync.pod_info import ClaimInfo, PodInfo
from giveway._kube.client.informer import Lister
from giveway._kube.objects import dra
from giveway._kube.objects.core import Pod
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.dra import extended
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._model.constraints import (
    NODE_NAME,
    WHOLE_CLUSTER,
    Constraints,
    Op,
    PodAffinityTerm,
    Requirement,
)
from giveway._model.resources import WHOLE, Task

_BOTH_WAYS = (
    "the pod asks for GPUs both in its containers' resources and through resourceClaims. "
    "Ask in one way."
)


@dataclass
class _Needs:
    """This is what a pod's claims amount to so far."""

    constraints: Constraints
    gpu_choices: extended.Choices
    specs: list[tuple[str, dra.ResourceClaimSpec]] = field(default_factory=list)
    """The claims for which devices are to be found, by the names that the pod gives them."""
    joins_gpus: bool = False


def claims_named_by(info: PodInfo, cache: ClaimCache) -> dict[ClaimInfo, str]:
    """Return a pod's claims, as far as their names are known, each with the pod's name for it."""
    pod = info.pod
    if pod.has_ended:
        return {}
    claims: dict[ClaimInfo, str] = {}
    for own_name, name in _names_of(info):
        if name:
            claims.setdefault(cache.get(pod.metadata.namespace, name), own_name)
    return claims


def _names_of(info: PodInfo) -> Iterator[tuple[str, str]]:
    pod = info.pod
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    for entry in pod.spec.resource_claims:
        yield entry.name, entry.resource_claim_name or made.get(entry.name, "")
    planned = next((plan.name for plan in info.claim_plans if not plan.uid), None)
    status = pod.status.extended_resource_claim_status
    if planned:
        yield extended.NAME, planned
    elif status and (info.node or not info.managed):
        # A waiting pod's is left from a bind that was called off, and it will get another.
        yield extended.NAME, status.resource_claim_name


def with_claims(task: Task, info: PodInfo, cache: ClaimCache, lister: Lister) -> Task:
    """Add a waiting pod's claims to its task, or raise NotSchedulable."""
    pod = info.pod
    needs = _Needs(task.constraints or Constraints(), info.gpu_choices)
    if pod.spec.resource_claims:
        _require_dra(cache, lister)
    made = {each.name for each in pod.status.resource_claim_statuses}
    for entry in pod.spec.resource_claims:
        if not entry.resource_claim_name and entry.name not in made:
            template = entry.resource_claim_template_name
            _template_spec(pod, template, lister)
            raise _waiting(f"Kubernetes has yet to make its claim from the template {template}.")
    for claim, own_name in info.claims.items():
        found = _usable(claim, info)
        if claim.terms.is_allocated:
            _join(claim, info, needs)
        elif info in claim.terms.carried:
            _follow_its_gang(claim, info, needs)
        else:
            needs.specs.append((own_name, found.spec))
            if claim.is_named_by(info):
                _take_turns(claim, info, needs)
    return _with_needs(task, pod, needs, cache, lister)


def with_own_claims(task: Task, info: PodInfo, cache: ClaimCache, lister: Lister) -> Task:
    """Add to a running pod's task the claims that would be made anew for its replacement."""
    needs = _Needs(task.constraints or Constraints(), info.gpu_choices)
    for claim, own_name in info.claims.items():
        if own_name != extended.NAME and not claim.is_named_by(info):
            if claim.claim is None:
                return _by_claim(task, info.pod, info.gpu_choices, cache, lister)[0]
            needs.specs.append((own_name, claim.claim.spec))
    try:
        return _with_needs(task, info.pod, needs, cache, lister)
    except NotSchedulable:
        return _by_claim(task, info.pod, info.gpu_choices, cache, lister)[0]


def with_templates(
    task: Task, template: Pod, gpu_choices: extended.Choices, cache: ClaimCache, lister: Lister
) -> Task:
    """Add the claims that a pod will get which has yet to be made. Named ones are not its own."""
    needs = _Needs(task.constraints or Constraints(), gpu_choices)
    for entry in template.spec.resource_claims:
        _require_dra(cache, lister)
        if name := entry.resource_claim_template_name:
            needs.specs.append((entry.name, _template_spec(template, name, lister)))
    return _with_needs(task, template, needs, cache, lister)


def _with_needs(task: Task, pod: Pod, needs: _Needs, cache: ClaimCache, lister: Lister) -> Task:
    task, made = _by_claim(task, pod, needs.gpu_choices, cache, lister)
    specs = [*needs.specs, (extended.NAME, made.spec)] if made else needs.specs
    claims = cache.offers.claims_of(specs, lister) if specs else None
    if task.devices and (needs.joins_gpus or (claims and claims.gpu_count)):
        raise NotSchedulable(PendingReason.UNSUPPORTED, _BOTH_WAYS)
    return replace(task, constraints=needs.constraints, claims=claims).as_requested()


def _by_claim(
    task: Task, pod: Pod, gpu_choices: extended.Choices, cache: ClaimCache, lister: Lister
) -> tuple[Task, extended.ExtendedClaim | None]:
    """Take out of a task the extended resources that only a claim can get, and return that."""
    names = [name for name, _ in task.extended if cache.is_only_by_claim(name, lister)]
    if gpu_choices:
        names += [name for name, _ in task.extended if is_gpu(name)]
        task = replace(task, devices=0, share=WHOLE, device_request=None)
    if not names:
        return task, None
    others = tuple((name, amount) for name, amount in task.extended if name not in names)
    return replace(task, extended=others), extended.extended_claim(pod, names, lister, gpu_choices)


def _require_dra(cache: ClaimCache, lister: Lister) -> None:
    if cache.obstacle:
        for kind in NEEDED:
            lister.get(kind, "", "")  # This has the informers look for the kind again at once.
        why = f"the pod has resourceClaims, but {cache.obstacle}"
        raise NotSchedulable(PendingReason.UNSUPPORTED, why)


def _template_spec(pod: Pod, name: str, lister: Lister) -> dra.ResourceClaimSpec:
    template = lister.get(dra.CLAIM_TEMPLATES, pod.metadata.namespace, name)
    if template is None:
        problem = lister.error(dra.CLAIM_TEMPLATES) or "it does not exist"
        raise _waiting(f"it needs the ResourceClaimTemplate {name}, but {problem.rstrip('.')}.")
    return template.spec.spec


def _usable(claim: ClaimInfo, info: PodInfo) -> dra.ResourceClaim:
    found = claim.claim
    if found is None:
        raise _waiting(f"its ResourceClaim {claim.name} does not exist.")
    if found.metadata.deletion_timestamp:
        raise _waiting(f"its ResourceClaim {claim.name} is being deleted.")
    owner = found.metadata.controller
    if not claim.is_named_by(info) and not (owner and owner.uid == info.pod.metadata.uid):
        why = f"its ResourceClaim {claim.name} was not made for this pod. Make the pod again."
        raise NotSchedulable(PendingReason.INVALID, why)
    return found


def _join(claim: ClaimInfo, info: PodInfo, needs: _Needs) -> None:
    """Tie a pod to the nodes of a claim that has its devices already."""
    terms = claim.terms
    about = f"its ResourceClaim {claim.name}"
    if terms.is_being_freed or info in terms.abandoned_by:
        raise _waiting(f"{about} is being freed, and will then be allocated anew.")
    if terms.is_full:
        raise _waiting(f"{about} has {dra.MOST_PODS_PER_CLAIM} pods, which is Kubernetes' limit.")
    if terms.team and info.attributes and terms.team != info.attributes.team:
        raise _waiting(
            f"the GPUs of {about} count against team {terms.team}, and the pod is of team "
            f"{info.attributes.team}. Pods that share GPUs have to be of one team."
        )
    needs.joins_gpus |= bool(terms.team)
    if terms.nodes is not None:
        nodes = needs.constraints.nodes
        selectors = (*nodes.selectors, (f"ResourceClaim {claim.name} is elsewhere", terms.nodes))
        needs.constraints = replace(needs.constraints, nodes=replace(nodes, selectors=selectors))


def _take_turns(claim: ClaimInfo, info: PodInfo, needs: _Needs) -> None:
    """Let only one of the pods that name a free claim be placed. The others will then join it."""
    why = f"ResourceClaim {claim.name} is being allocated for another pod"
    others = PodAffinityTerm((Requirement(f":{claim.id}", Op.EXISTS),), WHOLE_CLUSTER, why)
    constraints = needs.constraints
    needs.constraints = replace(
        constraints,
        labels=(*constraints.labels, (f":{claim.id}", info.gang.id if info.gang else "")),
        anti_affinity=(*constraints.anti_affinity, others),
    )


def _follow_its_gang(claim: ClaimInfo, info: PodInfo, needs: _Needs) -> None:
    """Put a pod on the node of the one that asks for the devices which they share."""
    carrier = Requirement(f":{claim.id}", Op.IN, (info.gang.id if info.gang else "",))
    why = f"pods that share ResourceClaim {claim.name} need one node"
    affinity = (*needs.constraints.affinity, PodAffinityTerm((carrier,), NODE_NAME, why))
    needs.constraints = replace(needs.constraints, affinity=affinity)


def _waiting(why: str) -> NotSchedulable:
    return NotSchedulable(PendingReason.WAITING_FOR_CLAIM, why)
