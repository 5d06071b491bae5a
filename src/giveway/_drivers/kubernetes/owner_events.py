"""This module sums up pods' Events for their controllers, where `kubectl describe job` looks."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._kube.objects.core import Pod
from giveway._protocol.units import count_of

_GATHER_FOR = 1.0
"""The pods of one owner tend to be told the same within this time."""
_AT_MOST_EVERY = 30.0


class Subject(NamedTuple):
    """This is the object that an Event is about."""

    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str


class KubeEvent(NamedTuple):
    """This is an Event that has yet to be written."""

    about: Subject
    reason: str
    message: str
    happened_at: str
    warning: bool
    once: bool


@dataclass
class _Batch:
    """This is what the pods of one owner were told for one reason, since the owner last was."""

    last: KubeEvent
    pods: set[str] = field(default_factory=set)


class OwnerEvents:
    """This gives an owner one Event for a reason at a time, however many pods it has."""

    def __init__(self, enqueue: Callable[[KubeEvent], None]) -> None:
        self._enqueue = enqueue
        self._batches: dict[tuple[Subject, str, str], _Batch] = {}

    def add(self, pod: Pod, event: KubeEvent) -> None:
        owner = pod.metadata.controller
        if owner is None:
            return
        about = Subject(
            owner.api_version, owner.kind, pod.metadata.namespace, owner.name, owner.uid
        )
        key = (about, event.reason, event.message if event.once else "")
        if key not in self._batches:
            self._batches[key] = _Batch(event)
            asyncio.get_running_loop().call_later(_GATHER_FOR, self._flush, key)
        batch = self._batches[key]
        batch.last = event
        batch.pods.add(pod.metadata.name)

    def _flush(self, key: tuple[Subject, str, str]) -> None:
        batch = self._batches[key]
        if not batch.pods:
            del self._batches[key]
            return
        event = batch.last
        message = event.message
        # What is said only once is known by its words, so those must not name a pod.
        if not event.once:
            others = len(batch.pods) - 1
            more = f" and {count_of(others, 'other')}" if others else ""
            message = f"Pod {event.about.name}{more}: {message}"
        self._enqueue(event._replace(about=key[0], message=message))
        batch.pods.clear()
        asyncio.get_running_loop().call_later(_AT_MOST_EVERY, self._flush, key)
