"""This module finds the GPUs that saved pods had through ResourceClaims.

Kubernetes clears a claim when its pods end, so only a list that was saved while they ran shows it.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import (
    DeviceClass,
    ResourceClaim,
    ResourceClaimSpec,
    ResourceClaimTemplate,
    ResourceSlice,
)
from giveway._kube.stored.binding_record import RECORD, peek
from giveway._kube.translate.dra.holdings import (
    cards_asked_for,
    claim_names_of,
    extended_claim_name,
)
from giveway._kube.translate.dra.inventory import Inventory
from giveway._model.claims import ClaimedDevice
from giveway._model.resources import WHOLE
from giveway._sources.history.pods import PodRun

ClaimObject = ResourceSlice | ResourceClaim | ResourceClaimTemplate | DeviceClass
CLAIM_TYPES: dict[str, type[ClaimObject]] = {
    "resourceslices.resource.k8s.io": ResourceSlice,
    "resourceclaims.resource.k8s.io": ResourceClaim,
    "resourceclaimtemplates.resource.k8s.io": ResourceClaimTemplate,
    "deviceclasses.resource.k8s.io": DeviceClass,
}


class SavedClaims:
    """This gathers DRA's objects from all the snapshots in a file. Add all before asking."""

    def __init__(self) -> None:
        self._slices: dict[str, ResourceSlice] = {}
        self._classes: dict[str, DeviceClass] = {}
        self._templates: dict[tuple[str, str], ResourceClaimSpec] = {}
        self._specs: dict[tuple[str, str], ResourceClaimSpec] = {}
        self._reserved: dict[tuple[str, str, str], dict[str, ResourceClaim]] = {}
        """The allocated claims by name, for each namespace, name and uid of a pod."""
        self.without_pods: set[str] = set()
        """The claims that were allocated and reserved for nobody when they were last seen."""

    def add(self, saved: ClaimObject) -> None:
        namespace, name = saved.metadata.namespace, saved.metadata.name
        match saved:
            case ResourceSlice():
                self._slices[name] = saved
            case DeviceClass():
                self._classes[name] = saved
            case ResourceClaimTemplate():
                self._templates[namespace, name] = saved.spec.spec
            case ResourceClaim():
                self._specs[namespace, name] = saved.spec
                self.without_pods.discard(f"{namespace}/claim/{name}")
                if saved.results and not saved.status.reserved_for:
                    self.without_pods.add(f"{namespace}/claim/{name}")
                for pod in saved.status.reserved_for if saved.results else ():
                    self._reserved.setdefault((namespace, pod.name, pod.uid), {})[name] = saved

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self._slices.values())

    def gpus_of(self, pod: Pod) -> dict[str, list[ClaimedDevice]] | None:
        """Return the GPUs of each of a pod's claims that had any, or None if that is not known.

        The keys are the claims' names. One that cannot have been shared may have none.
        """
        meta = pod.metadata
        seen = self._reserved.get((meta.namespace, meta.name, meta.uid), {})
        if seen and seen.keys() >= set(claim_names_of(pod)):
            by_claim = {name: self.inventory.claimed(claim) for name, claim in seen.items()}
            gpus = {name: [each for each in its if each.gpu] for name, its in by_claim.items()}
            return {name: its for name, its in gpus.items() if its}
        by_spec = self._by_specs(pod)
        record = peek(meta.annotations.get(RECORD, ""))
        if not by_spec and record and record.devices:
            gpus_in_all = record.claimed_gpus
            return {extended_claim_name(pod): [_unnamed(gpus_in_all)]} if gpus_in_all else {}
        return by_spec

    def _by_specs(self, pod: Pod) -> dict[str, list[ClaimedDevice]] | None:
        gpus: dict[str, list[ClaimedDevice]] = {}
        namespace = pod.metadata.namespace
        made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        for entry in pod.spec.resource_claims:
            spec = self._specs.get(
                (namespace, entry.resource_claim_name or made.get(entry.name, ""))
            )
            spec = spec or self._templates.get((namespace, entry.resource_claim_template_name))
            cards = cards_asked_for(spec, self._classes.values()) if spec else None
            if cards is None:
                return None
            if cards:
                gpus.setdefault(entry.resource_claim_name, []).append(_unnamed(cards * WHOLE))
        return gpus


def _unnamed(gpus: int) -> ClaimedDevice:
    """Stand for GPUs of which only the amount is known."""
    return ClaimedDevice("", "", "unknown", gpus)


def in_spells(runs: Iterable[PodRun]) -> Iterator[list[PodRun]]:
    """Group the runs that shared a claim by the unbroken spells for which it was in use."""
    spell: list[PodRun] = []
    end = 0.0
    for run in sorted(runs, key=lambda run: (run.start, run.created, run.job)):
        if spell and run.start >= end:
            yield spell
            spell = []
        spell.append(run)
        end = max(end, run.end)
    if spell:
        yield spell
