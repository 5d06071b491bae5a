"""This module reads a history and a fleet from pods and nodes that kubectl saved.

One file may hold several snapshots of a cluster, such as one for each day, one after another.
"""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.translate.attributes import QUEUE_KEYS
from giveway._kube.translate.cards import doubts_about_cards, share_under_hami, with_cards_counted
from giveway._kube.translate.devices import as_bound
from giveway._kube.translate.dra.holdings import (
    extended_claim_name,
    gpus_by_model,
    with_listed_gpus,
)
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.owners import Ownership, ownership_of
from giveway._kube.translate.resources import gpus_in, node_of, requests_of, task_of
from giveway._kube.translate.share_keys import share_of
from giveway._kube.translate.workloads import find
from giveway._model.claims import ClaimedDevice
from giveway._model.constraints import Constraints
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._model.job import Checkpointing
from giveway._model.resources import WHOLE, Node
from giveway._sources.files.documents import dig, items_of
from giveway._sources.files.kubectl import convert_object, finish_times, kind_of, times_in
from giveway._sources.files.text_file import TextFile
from giveway._sources.files.whole_lists import WholeLists
from giveway._sources.history.pods import (
    FLEET_CHANGED,
    PodRun,
    add_pod_runs,
    as_share_or_whole,
    resource_as_gpus,
    time_limit_in,
    with_whole_gpus,
)
from giveway._sources.history.saved_claims import CLAIM_TYPES, SavedClaims, in_spells
from giveway._sources.records import (
    NEVER_STARTED,
    NO_GPU,
    FleetSpec,
    History,
    JobMetadata,
    RecordedRequest,
)

_HOW_TO_SAVE = "Save it with: kubectl get nodes,pods,jobs -A -o json"
_OWNER_KINDS = {str(kind): kind for kind in find.KINDS}
_LOOSE_OBJECTS = -1
"""Objects that are each a document, and not in a list, make up the snapshot of this number."""
_DELETED_PODS_ARE_MISSING = Doubt(
    DoubtKind.JOBS_MISSING,
    [Figure.SPARE_GPUS, Figure.SAVING],
    "A saved list lacks the pods that had been deleted, so the cluster may have been busier, and "
    "it cannot show that any GPU is spare. kube-state-metrics, through --prometheus, has them all.",
)
_CLAIM_NOT_SAVED = (
    "its DRA claim was not saved while it ran. Add resourceclaims, resourceclaimtemplates and "
    "resourceslices"
)


class _SavedPod(NamedTuple):
    """This is a pod as the last snapshot that lists it shows it."""

    pod: Pod
    snapshot: int
    ended_at: float | None


class SavedCluster:
    """A SavedCluster is the pods, their owners and the GPU nodes in one file."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._history = History(file.name, "Kubernetes pods")
        self._nodes: dict[str, Node] = {}
        self._kube_nodes: dict[str, KubeNode] = {}
        # Each name is with whether a device plugin gave the node GPUs at that time.
        self._node_names_by_snapshot: dict[int, dict[str, bool]] = {}
        # A snapshot does not say when it was taken, so the latest time in it stands for that.
        self._snapshot_times: dict[int, float] = defaultdict(float)
        self._pods: dict[tuple[str, object], _SavedPod] = {}
        self._claims = SavedClaims()
        self._owners = InformerCache(None, find.KINDS)
        lists = WholeLists(_HOW_TO_SAVE)
        for number, document in lists.read(file):
            for raw in items_of(document):
                if not dig(raw, "kind"):
                    file.fail(f"it holds something other than Kubernetes objects. {_HOW_TO_SAVE}")
                self._add_object(raw, _LOOSE_OBJECTS if raw is document else number)
        lists.check_pages()
        self._keep_gpu_nodes()

    def fleet(self) -> FleetSpec | None:
        """Return the nodes of the snapshot with most GPUs, and of those the latest."""
        return max(reversed(self._fleets()), key=lambda fleet: fleet.gpus, default=None)

    def history(self) -> History:
        history = self._history
        lister = Lister(self._owners)
        add_pod_runs(history, list(self._runs(lister)))
        for claim in sorted(self._claims.without_pods):
            history.skipped.add("it is an allocated DRA claim that no pod uses", claim)
        history.assumptions.append(
            "Pods that had been deleted before a list was saved are missing."
        )
        history.doubts.append(_DELETED_PODS_ARE_MISSING)
        history.fleet = self.fleet()
        sizes = [fleet.gpus for fleet in self._fleets()]
        if len(set(sizes)) > 1:
            history.assumptions.append(FLEET_CHANGED)
            history.mean_gpus = statistics.fmean(sizes)
        return history.finish(is_dated=True, advice_if_empty=_HOW_TO_SAVE)

    def _fleets(self) -> list[FleetSpec]:
        """Return the nodes of each snapshot."""
        doubts = tuple(doubts_about_cards(self._nodes.values()))
        return [
            FleetSpec([with_whole_gpus(self._nodes[name]) for name in names], {}, [], doubts)
            for names in self._node_names_by_snapshot.values()
            if names
        ]

    def _add_object(self, raw: dict[str, Any], snapshot: int) -> None:
        kind = kind_of(raw)
        if kind in ("pods", "nodes"):
            self._snapshot_times[snapshot] = max([self._snapshot_times[snapshot], *times_in(raw)])
        if kind == "nodes":
            self._add_node(raw, snapshot)
        elif kind == "pods":
            self._add_pod(raw, snapshot)
        elif claim_type := CLAIM_TYPES.get(kind):
            self._claims.add(convert_object(raw, claim_type, self._file.name, kind))
        elif owner_kind := _OWNER_KINDS.get(kind):
            owner = convert_object(raw, owner_kind.type, self._file.name, kind)
            self._owners.store(owner_kind, owner, gone=False)

    def _add_node(self, raw: dict[str, Any], snapshot: int) -> None:
        kube_node = convert_object(raw, KubeNode, self._file.name, "nodes")
        node = node_of(with_cards_counted(kube_node), {})
        known = self._nodes.get(node.name)
        if node.devices or not (known and known.devices):
            self._kube_nodes[node.name] = kube_node
            self._nodes[node.name] = node
        self._node_names_by_snapshot.setdefault(snapshot, {})[node.name] = bool(node.devices)

    def _keep_gpu_nodes(self) -> None:
        """The slices that list a node's GPUs may come after it in the file."""
        by_dra = set()
        for name, node in list(self._nodes.items()):
            self._nodes[name] = with_listed_gpus(node, self._claims.inventory)
            if self._claims.inventory.gpus(name, {}):
                by_dra.add(name)
            elif not node.devices:
                del self._nodes[name]
        for names in self._node_names_by_snapshot.values():
            for name in [name for name in names if not (names[name] or name in by_dra)]:
                del names[name]

    def _add_pod(self, raw: dict[str, Any], snapshot: int) -> None:
        pod = convert_object(raw, Pod, self._file.name, "pods")
        if gpus_in(requests_of(pod)) or _gpu_fraction(pod) or pod.spec.resource_claims:
            key = (pod.id, pod.metadata.uid or pod.metadata.creation_timestamp)
            self._pods[key] = _SavedPod(pod, snapshot, _ended_at(raw) if pod.has_ended else None)
        elif "gpu-memory" in pod.metadata.annotations:
            self._history.skipped.add("it asks by gpu-memory, which is not read", pod.id)
        else:
            self._history.skipped.add(NO_GPU, pod.id)

    def _runs(self, lister: Lister) -> Iterator[PodRun]:
        """Yield the pods' runs. A claim that pods shared counts once, as the first of them."""
        sharers: dict[tuple[str, str, str], list[PodRun]] = {}
        for saved in self._pods.values():
            pod = saved.pod
            run = self._run_of(saved, lister)
            for name, part in self._parts_of(run, pod) if run else ():
                if name:
                    key = pod.metadata.namespace, name, pod.spec.node_name
                    sharers.setdefault(key, []).append(part)
                else:
                    yield part
        for runs in sharers.values():
            for first, *others in in_spells(runs):
                last = max([first, *others], key=lambda run: (run.end, not run.has_ended))
                yield first._replace(end=last.end, has_ended=last.has_ended)
                for other in others:
                    self._history.skipped.add("it shares the GPUs of another pod", other.job)

    def _parts_of(self, run: PodRun, pod: Pod) -> Iterator[tuple[str, PodRun]]:
        """Yield what a pod had to itself, under no name, and each claim that others could name."""
        has_claims = pod.spec.resource_claims or extended_claim_name(pod)
        by_claim = self._claims.gpus_of(pod) if has_claims else {}
        if by_claim is None and not run.request.gpus:
            self._history.skipped.add(_CLAIM_NOT_SAVED, pod.id)
            return
        by_claim = by_claim or {}
        if extended_claim_name(pod) and extended_claim_name(pod) in by_claim:
            run = run._replace(request=run.request._replace(gpus=0))  # The claim stands for them.
        named = {entry.resource_claim_name for entry in pod.spec.resource_claims} - {""}
        parts = {name: its for name, its in by_claim.items() if name in named}
        own = [each for name, its in by_claim.items() if name not in named for each in its]
        if own or run.request.gpus or not parts:
            parts = {"": own, **parts}
        for name, claimed in parts.items():
            yield name, self._with_claimed(run, claimed, pod) if claimed else run
            run = run._replace(request=RecordedRequest(gpus=0, nodes=1))  # Its CPUs count once.

    def _with_claimed(self, run: PodRun, claimed: list[ClaimedDevice], pod: Pod) -> PodRun:
        node = self._nodes.get(pod.spec.node_name) or Node("", ())
        by_model = gpus_by_model(claimed, node)
        gpus = as_share_or_whole(run.request.gpus + by_model.total() / WHOLE)
        models = tuple(sorted(filter(None, by_model)))
        return run._replace(request=run.request._replace(gpus=gpus, models=models))

    def _run_of(self, saved: _SavedPod, lister: Lister) -> PodRun | None:
        """Return a pod's run, or count the pod as skipped."""
        pod = saved.pod
        created = pod.metadata.creation_timestamp
        if not pod.spec.node_name:
            self._history.skipped.add(NEVER_STARTED, pod.id)
            return None
        if not (created and pod.bound_at):
            self._history.skipped.add("it does not say when it was created and bound", pod.id)
            return None
        ownership = ownership_of(pod, lister)
        return PodRun(
            job=ownership.job,
            metadata=_metadata_of(pod, ownership),
            request=self._request_of(pod),
            created=created.timestamp(),
            start=pod.bound_at,
            end=saved.ended_at or self._snapshot_times[saved.snapshot],
            has_ended=pod.has_ended,
            time_limit=time_limit_in(ownership.keys.get(f"{PREFIX}time-limit", "")),
        )

    def _request_of(self, pod: Pod) -> RecordedRequest:
        requests = requests_of(pod)
        task = task_of(requests, Constraints(), {}, None)
        if node := self._nodes.get(pod.spec.node_name):
            share = share_under_hami(pod, self._kube_nodes[node.name])
            gpus = (share or as_bound(task, node).gpus) / WHOLE
            model = node.devices[0].model
        else:
            gpus = sum(resource_as_gpus(name, count) for name, count in gpus_in(requests).items())
            model = ""
        return RecordedRequest(
            gpus=as_share_or_whole(gpus) or _gpu_fraction(pod),
            cpus=task.cpu / WHOLE,
            memory=task.memory,
            models=(model,) if model else (),
            nodes=1,
        )


def _metadata_of(pod: Pod, ownership: Ownership) -> JobMetadata:
    keys = ownership.keys
    checkpointing = None
    with contextlib.suppress(KeyError, ValueError):
        checkpointing = Checkpointing.parse(keys[f"{PREFIX}checkpoint"])
    namespace = pod.metadata.namespace or "default"
    priority_class = pod.spec.priority_class_name
    return JobMetadata(
        team=namespace,
        user=keys.get(f"{PREFIX}user", namespace),
        tier=keys.get(f"{PREFIX}tier", ""),
        classes=(priority_class,) if priority_class else (),
        checkpointing=checkpointing,
        queue=next((keys[key] for key in (f"{PREFIX}team", *QUEUE_KEYS) if key in keys), ""),
        priority=pod.spec.priority if priority_class else None,
        preemptible=not (ownership.serving or ownership.interactive),
    )


def _gpu_fraction(pod: Pod) -> float:
    """Return the share of a GPU that a pod asks for by a key, or 0."""
    try:
        share = share_of(pod.metadata.keys)
    except NotSchedulable:
        return 0
    return share.size / WHOLE if share else 0


def _ended_at(raw: dict[str, Any]) -> float | None:
    # A pod that the kubelet rejected has no container that finished.
    return max(finish_times(raw), default=0) or max(times_in(raw), default=None)
