"""A cluster's objects as a fleet."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from giveway._audit import dra, quotas
from giveway._audit.fleet import Fleet, Holder, Seat, Site, Waiter
from giveway._audit.objects import Objects
from giveway._audit.pods import Nature, nature_of, trouble_of
from giveway._engine import Resources
from giveway._kube.client.informer import Lister
from giveway._kube.objects import kinds
from giveway._kube.objects.batch import JOBS_WITH_TEMPLATES
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import RESOURCE_CLAIMS
from giveway._kube.objects.meta import ObjectMeta
from giveway._kube.translate.constraints import constraints_of
from giveway._kube.translate.devices import (
    AMD_GPU,
    MAX_DEVICES,
    NVIDIA_GPU,
    as_bound,
    is_gpu,
    model_of,
)
from giveway._kube.translate.resources import CORDON, gpus_in, node_of, requests_of, task_of
from giveway._kube.translate.workloads.gang_keys import GANG
from giveway._model.constraints import Constraints
from giveway._model.resources import UNPARTITIONED, WHOLE, Binding, Device, Node, Task
from giveway._policy.schema import Policy
from giveway._protocol.units import count_of
from giveway._sources.telemetry.attribution import Attribution, devices_of_pod, gang_usage
from giveway._sources.telemetry.series import Telemetry

# Taints by which Kubernetes or an autoscaler says that a node is unwell, unready or on its way out.
_DOWN = (
    *("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"),
    *("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupt", "karpenter.sh/unregistered"),
)
_KUEUE = "kueue.x-k8s.io/"
_MOST_PODS_OF_A_JOB = 10_000


class Cluster:
    def __init__(self, objects: Objects, policy: Policy, at: float) -> None:
        self._objects, self._policy, self._at = objects, policy, at
        self._lookup = Lister(objects.mirror)
        self._pods = [pod for pod in objects.all(kinds.PODS) if not pod.has_ended]
        self._claimed = dra.cards_by_pod(objects)
        self._notes = list(objects.notes)
        self._sites = {node.name: _site(node) for node in self._with_lost_cards(self._nodes())}

    def _nodes(self) -> Iterator[Node]:
        by_dra = dra.cards_by_node(self._objects)
        nodes = {each.metadata.name: node_of(each, {}) for each in self._objects.all(kinds.NODES)}
        for name in dict.fromkeys([*nodes, *by_dra]):
            node = nodes.get(name) or Node(name, ())
            if not node.devices and (cards := by_dra.get(name)):
                extras = dict(node.extended) | {NVIDIA_GPU: len(cards)}
                node = replace(node, devices=tuple(cards), extended=tuple(extras.items()))
            yield node

    def _with_lost_cards(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """A pod keeps its GPUs when the device plugin stops offering them."""
        held, short = Counter[str](), []
        for pod in self._pods:
            held[pod.spec.node_name] += gpus_in(requests_of(pod)).get(NVIDIA_GPU, 0)
        for node in nodes:
            if (lost := min(held[node.name], MAX_DEVICES) - len(node.devices)) > 0:
                card = node.devices[0] if node.devices else Device(model_of(dict(node.labels)))
                node = replace(node, devices=(*node.devices, *[card] * lost))
                short.append(node.name)
            yield node
        if short:
            self._notes.append(
                f"pods hold more GPUs than are offered on {count_of(len(short), 'node')}, such as "
                f"{short[0]}. Those count too. Check the device plugin."
            )

    def fleet(self, title: str, telemetry: Telemetry | None) -> Fleet:
        places = {pod.id: pod.spec.node_name for pod in self._pods if pod.spec.node_name}
        attribution = Attribution(telemetry or Telemetry([]), self._sites, places)
        jobs: dict[str, list[tuple[Pod, Task, Nature]]] = {}
        for pod in self._pods:
            part, site = self._part(pod), self._sites.get(pod.spec.node_name)
            if site:
                site.room = site.room.sub(Binding("", (), part))
            is_leaving = pod.metadata.deletion_timestamp is not None
            # A gang's launcher has no GPU, and the gang cannot work without it.
            matters = part.devices or not pod.spec.node_name or pod.metadata.keys
            if (site and part.devices) if is_leaving else matters:
                nature = nature_of(pod, self._lookup, self._policy)
                nature = nature._replace(job=pod.id, least=None) if is_leaving else nature
                jobs.setdefault(nature.job, []).append((pod, part, nature))
        holders = list(filter(None, (self._holder(pods, attribution) for pods in jobs.values())))
        waiters = filter(None, map(self._waiter, jobs.values()))
        found = quotas.quotas_of(self._objects, self._policy, holders)
        gpus = Counter[str]()
        for site in self._sites.values():
            gpus[site.model] += sum(card.slice.size for card in site.node.devices)
        self._note_what_is_unseen(telemetry)
        self._notes += attribution.warnings()
        return Fleet(
            title=title,
            at=self._at,
            gpus=dict(+gpus),
            holders=holders,
            spans=attribution.spans,
            waiters=[*waiters, *self._jobs_without_pods()],
            sites=[site for site in self._sites.values() if site.sizes],
            quotas=found,
            notes=self._notes,
        )

    def _part(self, pod: Pod) -> Task:
        requests = requests_of(pod)
        if self._claimed[pod.id] and not gpus_in(requests):
            requests[NVIDIA_GPU] = self._claimed[pod.id] * WHOLE
        waits = not pod.spec.node_name and gpus_in(requests)
        terms = (
            Constraints(nodes=constraints_of(pod, self._lookup, (), ()).nodes)
            if waits
            else Constraints()
        )
        return task_of(requests, terms, {}, None)

    def _holder(
        self, pods: list[tuple[Pod, Task, Nature]], attribution: Attribution
    ) -> Holder | None:
        seats, steps, troubles, times = [], [], [], []
        for pod, part, _ in pods:
            if (site := self._sites.get(pod.spec.node_name)) and part.devices and site.sizes:
                node, bound = site.node, as_bound(part, site.node)
                memory = next(
                    (card.memory for card in node.devices if card.slice == bound.slice), 0
                )
                resource = bound.slice.resource or next(n for n, _ in part.extended if is_gpu(n))
                seats.append(
                    Seat(node.name, site.model, bound.devices, bound.gpus, memory, resource, part)
                )
                times.append(pod.bound_at or _made_at(pod.metadata, 0))
                since = 0 if all(a == b for a, b in attribution.spans) else times[-1]
                steps.append(attribution.usage_of_pod(devices_of_pod(pod.id, node, bound), since))
                troubles.append(trouble_of(pod, self._objects, self._at))
        if not seats:
            return None
        nature = min((each for _, _, each in pods), key=lambda each: each.importance)
        placed = sum(bool(pod.spec.node_name) for pod, _, _ in pods)
        return Holder(
            id=nature.job,
            team=nature.team,
            seats=seats,
            steps=[gang_usage(each) for each in zip(*steps, strict=True)],
            since=max(times),
            tier=nature.tier,
            importance=nature.importance,
            interactive=nature.interactive,
            serving=nature.serving,
            trouble=troubles[0] if all(troubles) else None,
            missing_pods=max(0, min(nature.least or len(pods), len(pods)) - placed),
        )

    def _waiter(self, pods: list[tuple[Pod, Task, Nature]]) -> Waiter | None:
        pending = [(pod, part) for pod, part, _ in pods if not pod.spec.node_name and part.devices]
        if not pending:
            return None
        (pod, _), nature = (
            pending[0],
            min((each for *_, each in pods), key=lambda each: each.importance),
        )
        scheduled, held_by = pod.condition("PodScheduled"), None
        if any(gate.name.startswith(_KUEUE) for gate in pod.spec.scheduling_gates):
            held_by = "its queue in Kueue"
        elif pod.spec.scheduling_gates or (scheduled and scheduled.reason == "Reclaimed"):
            return None
        elif scheduled and scheduled.reason == "HeldByPolicy":
            held_by = "its team's limit"
        parts = [part for _, part in pending]
        return self._waiting(nature, parts, _made_at(pod.metadata, self._at), held_by)

    @staticmethod
    def _waiting(nature: Nature, parts: list[Task], since: float, held_by: str | None) -> Waiter:
        return Waiter(
            id=nature.job,
            team=nature.team,
            parts=parts,
            since=since,
            tier=nature.tier,
            importance=nature.importance,
            held_by=held_by,
            models=nature.models,
        )

    def _jobs_without_pods(self) -> Iterator[Waiter]:
        """A quota keeps a Job's pods from being made at all."""
        full = quotas.namespaces_with_quota(self._objects)
        for job in self._objects.all(JOBS_WITH_TEMPLATES):
            meta, spec, status = job.metadata, job.spec, job.status
            queued = spec.suspend and f"{_KUEUE}queue-name" in meta.labels
            over = any(
                c.get("type") in ("Complete", "Failed") and c.get("status") == "True"
                for c in status.conditions
            )
            lacks = min(spec.wanted_pods(status.succeeded) - status.active, _MOST_PODS_OF_A_JOB)
            if over or lacks <= 0 or not (queued or (meta.namespace in full and not spec.suspend)):
                continue
            own = replace(spec.template.metadata, name=meta.name, namespace=meta.namespace)
            pod = Pod(own, spec.template.spec)
            part = self._part(pod)
            if part.devices and (queued or part.gpus > full[meta.namespace]):
                nature = nature_of(pod, self._lookup, self._policy)
                is_gang = nature.job != pod.id or (meta.keys | own.keys).get(GANG) == "true"
                held_by = "its queue in Kueue" if queued else "its namespace's ResourceQuota"
                waiter = self._waiting(nature, [part] * lacks, _made_at(meta, self._at), held_by)
                waiter.id, waiter.needs_all = f"{meta.namespace}/job/{meta.name}", queued or is_gang
                yield waiter

    def _note_what_is_unseen(self, telemetry: Telemetry | None) -> None:
        seen, notes = self._objects.seen, self._notes
        claiming = {pod.spec.node_name for pod in self._pods if pod.spec.resource_claims}
        if claiming and str(RESOURCE_CLAIMS) not in seen:
            notes.append(
                "some pods have DRA claims, which are not counted. Save resourceclaims too."
            )
            for name in claiming & self._sites.keys():
                self._sites[name].is_down = True
        lost = {pod.spec.node_name for pod in self._pods if gpus_in(requests_of(pod))} - {
            "",
            *self._sites,
        }
        if lost:
            notes.append(
                f"GPU pods are on {count_of(len(lost), 'node')} not listed, and are left out."
            )
        if "pods" not in seen:
            notes.append("no pod is listed, so every GPU is taken to be free.")
        elif (
            not {"resourcequotas", "clusterqueues.kueue.x-k8s.io"} & seen
            and not self._objects.notes
        ):
            notes.append(
                "no quota is listed. To find idle quota, save resourcequotas and jobs too."
            )
        notes += telemetry.all_warnings() if telemetry else ()


def _made_at(meta: ObjectMeta, otherwise: float) -> float:
    return meta.creation_timestamp.timestamp() if meta.creation_timestamp else otherwise


def _site(node: Node) -> Site:
    plain = next(
        (name for name, n in node.extended if n and name in (NVIDIA_GPU, AMD_GPU)), NVIDIA_GPU
    )
    sizes = {
        plain if c.slice == UNPARTITIONED else c.slice.resource: c.slice.size for c in node.devices
    }
    is_down = any(t.key.startswith(_DOWN) and t.key != CORDON.key for t in node.taints)
    return Site(node, Resources.of(node), sizes, is_down)
