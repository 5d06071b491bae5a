"""This module says what a cluster's objects do not show, and which figures that puts in doubt."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from giveway._audit.fleet import (
    FleetNode,
    PendingJob,
)
from giveway._audit.readers.claims import ClusterClaims
from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._kube.objects.batch import JOBS_WITH_TEMPLATES
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import RESOURCE_CLAIMS
from giveway._kube.objects.kinds import NODES, PODS
from giveway._kube.objects.kueue import CLUSTER_QUEUES
from giveway._kube.objects.quotas import RESOURCE_QUOTAS
from giveway._kube.translate.cards import (
    card_count,
    doubts_about_cards,
    is_under_hami,
)
from giveway._kube.translate.devices import NVIDIA_GPU
from giveway._kube.translate.dra.holdings import claim_names_of
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._protocol.units import count_of
from giveway._sources.telemetry.attribution import (
    Attribution,
    PodDevices,
)

_QUOTA_KINDS = (RESOURCE_QUOTAS, CLUSTER_QUEUES, JOBS_WITH_TEMPLATES)


@dataclass
class ClusterDoubts:
    """This looks for what is missing from a cluster's objects. `pods` are those that are live."""

    objects: ClusterObjects
    pods: list[Pod]
    nodes: Mapping[str, FleetNode]
    claims: ClusterClaims

    def find(
        self,
        attribution: Attribution,
        holders: Mapping[str, list[PodDevices]],
        pending: list[PendingJob],
    ) -> Iterator[Doubt]:
        """`holders` has, by node, the pods that were given whole GPUs."""
        yield from self._doubts_about_objects()
        yield from self._doubts_about_claims(pending)
        yield from self._doubts_about_sharing(attribution, holders, pending)

    def nodes_with_unlisted_claims(self) -> set[str]:
        if self.objects.has_listed(RESOURCE_CLAIMS):
            return set()
        return {
            pod.spec.node_name
            for pod in self.pods
            if pod.spec.resource_claims or claim_names_of(pod)
        }

    def notes_on_missing_objects(self) -> Iterator[str]:
        objects = self.objects
        if objects.denied:
            yield f"you may not list {', '.join(objects.denied)}."
        has_quotas = objects.has_listed(RESOURCE_QUOTAS) or objects.has_listed(CLUSTER_QUEUES)
        if objects.has_listed(PODS) and not has_quotas and not objects.denied:
            yield "no quota is listed. To find idle quota, save resourcequotas and jobs too."

    def _doubts_about_objects(self) -> Iterator[Doubt]:
        objects = self.objects
        yield from doubts_about_cards(node.node for node in self.nodes.values())
        if not objects.has_listed(PODS):
            yield _unlisted(
                "No pod is listed, so every GPU looks free. Save the pods too, with -A."
            )
        if self.nodes_with_unlisted_claims():
            yield _unlisted("Some pods have DRA claims, which are not listed. Add resourceclaims.")
        nodes_in_use = {pod.spec.node_name for pod in self.pods if gpus_in(requests_of(pod))}
        if unlisted := [name for name in nodes_in_use if name and name not in self.nodes]:
            nodes = count_of(len(unlisted), "unlisted node")
            yield _unlisted(f"The GPU pods on {nodes} are left out. Save all of the nodes.")
        unoffered = [
            node.metadata.name
            for node in objects.all(NODES)
            if card_count(node) and not self.nodes[node.metadata.name].device_sizes
        ]
        if unoffered:
            yield _unlisted(
                f"The cards of {count_of(len(unoffered), 'node')}, such as {unoffered[0]}, are "
                f"left out, since they are not offered as {NVIDIA_GPU}. Check the device plugin."
            )
        if denied := [str(kind) for kind in _QUOTA_KINDS if str(kind) in objects.denied]:
            text = f"Idle quota may be missed. Ask for the right to list {', '.join(denied)}."
            yield Doubt(DoubtKind.UNLISTED, [Figure.WASTE], text)

    def _doubts_about_claims(self, pending: list[PendingJob]) -> Iterator[Doubt]:
        if self.claims.has_unlisted_gpus():
            yield _unlisted(
                "Some DRA claims have GPUs that no slice lists. Check the DRA driver, "
                "or if the cluster was saved, add resourceslices."
            )
        if untried := [job.id for job in pending if not job.tasks]:
            text = (
                f"For {count_of(len(untried), 'waiting job')}, such as {untried[0]}, only a "
                "scheduler can tell which GPUs its claims would take, so room may be missed."
            )
            yield Doubt(DoubtKind.UNMEASURED, [Figure.WASTE], text)

    def _doubts_about_sharing(
        self,
        attribution: Attribution,
        holders: Mapping[str, list[PodDevices]],
        pending: list[PendingJob],
    ) -> Iterator[Doubt]:
        if shared := [name for name in holders if attribution.shows_sharing(holders[name])]:
            text = (
                f"Telemetry shows pods that share a card on {count_of(len(shared), 'node')}, such "
                f"as {shared[0]}, whose GPUs are offered as whole. So nothing is priced. The label "
                f"{NVIDIA_GPU}.count on each such node would tell how many cards it has."
            )
            yield Doubt(DoubtKind.CARDS_UNKNOWN, [Figure.COST, Figure.SAVING], text)
        if pending and any(map(is_under_hami, self.objects.all(NODES))):
            text = "Waiting pods are not tried on HAMi's nodes, so room there may be missed."
            yield Doubt(DoubtKind.UNMEASURED, [Figure.WASTE], text)


def _unlisted(text: str) -> Doubt:
    return Doubt(DoubtKind.UNLISTED, [Figure.HELD, Figure.WASTE], text)
