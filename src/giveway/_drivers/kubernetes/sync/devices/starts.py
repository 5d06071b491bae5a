"""This module turns the devices that the engine has chosen into plans for the pods' claims."""

from collections.abc import Mapping, Sequence

import msgspec

from giveway._drivers.kubernetes.sync.devices.claim_cache import ClaimCache
from giveway._drivers.kubernetes.sync.devices.pod_claims import claims_named_by
from giveway._drivers.kubernetes.sync.pod_info import Assumption, ClaimInfo, PodInfo
from giveway._engine import Engine
from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.translate.dra import extended
from giveway._kube.translate.dra.allocation import allocation_of
from giveway._kube.translate.dra.claim_plans import ClaimPlan, name_for_extended
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._model.claims import ClaimedDevice
from giveway._model.resources import Binding

_Planned = tuple[ClaimPlan, Assumption]


class ClaimPlanner:
    """A planner is made for the start of one job, which gets all of its claims or none."""

    def __init__(self, cache: ClaimCache, informers: InformerCache, engine: Engine) -> None:
        self._cache = cache
        self._lister = Lister(informers)
        self._engine = engine
        self._allocated_now: dict[ClaimInfo, _Planned] = {}

    def assume(self, bindings: Mapping[PodInfo, Binding]) -> None:
        """Give the pods their plans, or raise NotSchedulable and change nothing."""
        planned = {info: self._plan_for_extended(info, bindings[info]) for info in bindings}
        uses = [(claim, info) for info in bindings for claim in info.claims]
        # A pod that only shares a claim comes after the one that asks for its devices.
        for claim, info in sorted(uses, key=lambda use: use[1] in use[0].terms.carried):
            planned[info].append(self._plan(claim, info, bindings[info]))
        for info, plans in planned.items():
            info.claim_plans = tuple(plan for plan, _ in plans)
            for plan, assumption in plans:
                self._cache.assume(plan, assumption)
            if plans:
                self._cache.set_claims(info, claims_named_by(info, self._cache))

    def _plan(self, claim: ClaimInfo, info: PodInfo, binding: Binding) -> _Planned:
        own_name = info.claims[claim]
        found = claim.claim
        assert found, f"{info.pod.id} was queued without {claim.id}"
        earlier = self._allocated_now.get(claim) or next(iter(claim.assumptions.items()), None)
        devices = _devices_of(own_name, binding.claimed)
        if claim.terms.is_allocated:
            allocation = earlier[0].allocation if earlier else None
            devices, node = claim.devices, claim.node
        elif earlier:
            allocation = earlier[0].allocation
            devices, node = earlier[1].devices, earlier[1].node
        else:
            inventory = self._cache.offers.inventory
            node = binding.node
            allocation = allocation_of(inventory, self._lister, own_name, found.spec, devices, node)
        has_others = not set(_devices_of(own_name, binding.claimed)) <= set(devices)
        if has_others or (devices and node not in ("", binding.node)):
            why = f"its ResourceClaim {claim.name} has just been allocated for another pod."
            raise NotSchedulable(PendingReason.WAITING_FOR_CLAIM, why)
        ids = frozenset(device.device for device in devices)
        plan = ClaimPlan(claim.namespace, claim.name, found.metadata.uid, ids, allocation)
        planned = self._allocated_now[claim] = plan, Assumption(info, node, devices)
        return planned

    def _plan_for_extended(self, info: PodInfo, binding: Binding) -> list[_Planned]:
        """Plan the claim that a scheduler makes for what a pod's containers ask of DRA drivers."""
        claims = info.task.claims
        gpus: list[str] = []
        if not (claims and claims.gpu_count):
            on_node = self._engine.node(binding.node).devices
            gpus = [on_node[number].id for number in binding.devices if on_node[number].id]
        devices = _devices_of(extended.NAME, binding.claimed)
        if not (gpus or devices):
            return []
        pod = info.pod
        requests = +requests_of(pod)
        resources = [name for name in requests if self._cache.is_only_by_claim(name, self._lister)]
        resources += gpus_in(requests) if gpus or info.gpu_choices else ()
        made = extended.extended_claim(pod, resources, self._lister, info.gpu_choices)
        if made is None:
            why = f"no DeviceClass serves {' or '.join(resources)} any more."
            raise NotSchedulable(PendingReason.WAITING_FOR_CLAIM, why)
        if gpus:
            devices += extended.with_gpus(made, gpus)
        inventory = self._cache.offers.inventory
        plan = ClaimPlan(
            pod.metadata.namespace,
            name_for_extended(pod),
            uid="",
            devices=frozenset(device.device for device in devices),
            allocation=allocation_of(
                inventory, self._lister, extended.NAME, made.spec, devices, binding.node
            ),
            spec=msgspec.to_builtins(made.spec),
            mappings=tuple(made.mappings),
        )
        return [(plan, Assumption(info, binding.node, devices))]


def _devices_of(own_name: str, claimed: Sequence[ClaimedDevice]) -> tuple[ClaimedDevice, ...]:
    return tuple(device for device in claimed if device.choice.startswith(f"{own_name}/"))
