"""A history from saved pods and nodes. Saves of several days may follow each other in one file."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.translate.attributes import QUEUE_KEYS
from giveway._kube.translate.devices import as_bound
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.owners import ownership_of
from giveway._kube.translate.resources import gpus_in, node_of, requests_of, task_of
from giveway._kube.translate.workloads import find
from giveway._model.constraints import Constraints
from giveway._model.job import Checkpointing
from giveway._model.resources import WHOLE, Node
from giveway._sources.files.documents import dig, items_of, list_at, read_documents
from giveway._sources.files.kubectl import convert_object, kind_of
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.pods import (
    FLEET_CHANGED,
    Life,
    add_lives,
    as_share_or_whole,
    gpus_of,
    whole_cards,
)
from giveway._sources.records import (
    NEVER_STARTED,
    NO_GPU,
    FleetSpec,
    History,
    JobMetadata,
    RecordedRequest,
)

_HOW = "Save it with: kubectl get nodes,pods,jobs -A -o json"
_OWNERS = {str(kind): kind for kind in find.KINDS}
_DELETED = (
    "Only pods that had not been deleted are in a saved list, so the cluster may have been busier. "
    "kube-state-metrics, through --prometheus, has them all."
)


class _Seen(NamedTuple):
    pod: Pod
    save: int
    ended_at: float | None


class SavedCluster:
    def __init__(self, file: TextFile) -> None:
        self._file, self._history = file, History(file.name, "Kubernetes pods")
        self._nodes: dict[str, Node] = {}
        self._with_gpus: dict[int, dict[str, None]] = {}
        self._pods: dict[tuple[str, object], _Seen] = {}
        self._owners = InformerCache(None, find.KINDS)
        self._saved_at: dict[int, float] = defaultdict(float)
        for save, document in read_documents(file, _HOW):
            for raw in items_of(document):
                if not dig(raw, "kind"):
                    file.fail(f"it holds something other than Kubernetes objects. {_HOW}")
                # Objects that are each a document are all of one save.
                self._take(raw, -1 if raw is document else save)

    def fleet(self) -> FleetSpec | None:
        """Nodes come and go, so it is that of the save with most GPUs."""
        saves = (
            FleetSpec([whole_cards(self._nodes[name]) for name in names], {}, [])
            for names in reversed(self._with_gpus.values())
        )
        fleet = max(saves, key=lambda each: each.gpus, default=None)
        if fleet and any(len(names) != len(fleet.nodes) for names in self._with_gpus.values()):
            self._history.assumptions.append(FLEET_CHANGED)
        return fleet

    def history(self) -> History:
        history, lookup = self._history, Lister(self._owners)
        lives = (self._life(seen, lookup) for seen in self._pods.values())
        add_lives(history, filter(None, lives))
        history.assumptions.append(_DELETED)
        history.fleet = self.fleet()
        return history.close(is_dated=True, if_empty=_HOW)

    def _take(self, raw: dict[str, Any], save: int) -> None:
        kind, source = kind_of(raw), self._file.name
        if kind in ("pods", "nodes"):
            self._saved_at[save] = max([self._saved_at[save], *_times_in(raw)])
        if kind == "nodes":
            node = node_of(convert_object(raw, KubeNode, source, kind), {})
            if node.devices:
                self._nodes[node.name] = node
                self._with_gpus.setdefault(save, {})[node.name] = None
        elif kind == "pods":
            pod = convert_object(raw, Pod, source, kind)
            if gpus_in(requests_of(pod)) or _fraction(pod):
                key = (pod.id, pod.metadata.uid or pod.metadata.creation_timestamp)
                self._pods[key] = _Seen(pod, save, _ended_at(raw) if pod.has_ended else None)
            else:
                is_unread = pod.spec.resource_claims or "gpu-memory" in pod.metadata.annotations
                unread = "it asks by a DRA claim or by gpu-memory, which are not read"
                self._history.skipped.add(unread if is_unread else NO_GPU, pod.id)
        elif owner := _OWNERS.get(kind):
            self._owners.store(owner, convert_object(raw, owner.type, source, kind), gone=False)

    def _life(self, seen: _Seen, lookup: Lister) -> Life | None:
        pod, made = seen.pod, seen.pod.metadata.creation_timestamp
        if not (pod.spec.node_name and made and pod.bound_at):
            untimed = "it does not say when it was made and bound"
            self._history.skipped.add(untimed if pod.spec.node_name else NEVER_STARTED, pod.id)
            return None
        job, _, keys, interactive, serving = ownership_of(pod, lookup)
        habit = None
        with contextlib.suppress(KeyError, ValueError):
            habit = Checkpointing.parse(keys[f"{PREFIX}checkpoint"])
        namespace, class_name = pod.metadata.namespace or "default", pod.spec.priority_class_name
        marks = JobMetadata(
            team=namespace,
            user=keys.get(f"{PREFIX}user", namespace),
            tier=keys.get(f"{PREFIX}tier", ""),
            classes=(class_name,) if class_name else (),
            checkpointing=habit,
            queue=next((keys[k] for k in (f"{PREFIX}team", *QUEUE_KEYS) if k in keys), ""),
            priority=pod.spec.priority if class_name else None,
            stays=serving or interactive,
        )
        end = seen.ended_at or self._saved_at[seen.save]
        return Life(job, marks, self._need(pod), made.timestamp(), pod.bound_at, end, pod.has_ended)

    def _need(self, pod: Pod) -> RecordedRequest:
        requests, node = requests_of(pod), self._nodes.get(pod.spec.node_name)
        part = task_of(requests, Constraints(), {}, None)
        gpus = sum(gpus_of(name, count) for name, count in gpus_in(requests).items())
        models: tuple[str, ...] = ()
        if node and node.devices:
            gpus, model = as_bound(part, node).gpus / WHOLE, node.devices[0].model
            models = (model,) if model else ()
        return RecordedRequest(
            as_share_or_whole(gpus) or _fraction(pod),
            part.cpu / WHOLE,
            part.memory,
            models,
            nodes=1,
        )


def _fraction(pod: Pod) -> float:
    """As KAI's pods ask for a share."""
    text = pod.metadata.annotations.get("gpu-fraction", "")
    return float(text) if re.fullmatch(r"0?\.[0-9]+", text) else 0


def _ended_at(raw: dict[str, Any]) -> float | None:
    """A pod that the kubelet turned away has no container that finished."""
    containers = list_at(raw, "status", "containerStatuses")
    finished = _moments(dig(each, "state", "terminated", "finishedAt") for each in containers)
    return max(finished, default=0) or max(_times_in(raw), default=None)


def _times_in(raw: dict[str, Any]) -> Iterator[float]:
    texts = [dig(raw, "metadata", "creationTimestamp")]
    for each in list_at(raw, "status", "conditions"):
        texts += [dig(each, "lastTransitionTime"), dig(each, "lastHeartbeatTime")]
    for each in list_at(raw, "status", "containerStatuses"):
        texts.append(dig(each, "state", "terminated", "finishedAt"))
    return _moments(iter(texts))


def _moments(texts: Iterator[Any]) -> Iterator[float]:
    for text in texts:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            yield datetime.fromisoformat(text).timestamp()
