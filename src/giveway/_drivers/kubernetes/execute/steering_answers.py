"""This module answers the keys by which users steer their work: it ends owners, and tells pods."""

from collections.abc import Sequence
from datetime import UTC
from functools import partial

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.suspension import Suspender
from giveway._drivers.kubernetes.owner_events import Subject
from giveway._drivers.kubernetes.sync.owner_review import EndingChange
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._drivers.kubernetes.sync.requests import Update
from giveway._kube.translate.attributes import JobAttributes
from giveway._protocol.dates import show_moment
from giveway._protocol.units import show_duration

_CANNOT_REQUEUE = "giveway.dev/requeue does nothing, since no controller would make this pod again."


class SteeringAnswers:
    """This queues the writes that say what has come of a cancel, an update or a wrong key."""

    def __init__(
        self, driver: KubernetesDriver, writer: BackgroundWriter, suspender: Suspender
    ) -> None:
        self._driver = driver
        self._writer = writer
        self._suspender = suspender

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        for change in self._driver.endings_in_step:
            self._change_ending(change)
        for update in self._driver.updates_in_step:
            self._answer_running(update)
        for group in groups:
            for info in group.pods:
                if info.record and info.pod.spec.node_name and info.is_live:
                    self._warn_of_bad_steering(info)
                if info.is_pending:
                    self._answer_waiting(info)
                info.changes_answered = info.changes

    def _warn_of_bad_steering(self, info: PodInfo) -> None:
        if info.bad_steering:
            self._writer.advise(info.pod, info.bad_steering)
        if info.new_requeue_request and not info.bound_record.attributes.requeue:
            self._writer.advise(info.pod, _CANNOT_REQUEUE)

    def _answer_running(self, update: Update) -> None:
        for info in update.job.pods:
            if update.attributes:
                self._tell_of_update(info, update.attributes)
            elif info.changes != info.changes_answered:
                message = f"It runs on as it was: {update.refusal}"
                once = info.changes_answered is None  # The last leader may have said so.
                self._writer.event(info.pod, "UpdateRefused", message, warning=True, once=once)

    def _answer_waiting(self, info: PodInfo) -> None:
        if info.changes_answered in (None, info.changes):
            return
        if info.attributes:
            self._tell_of_update(info, info.attributes)
        else:
            message = f"It cannot be queued so: {info.not_schedulable}"
            self._writer.event(info.pod, "UpdateRefused", message, warning=True)

    def _tell_of_update(self, info: PodInfo, new: JobAttributes) -> None:
        limit = show_duration(new.time_limit) if new.time_limit else "none"
        deadline = show_moment(new.deadline, UTC) if new.deadline else "none"
        message = f"Its tier is {new.tier}, its time limit {limit}, and its deadline {deadline}."
        self._writer.event(info.pod, "Updated", message)

    def _change_ending(self, change: EndingChange) -> None:
        owner, ending, seen = change
        write = partial(self._suspender.set_ending, owner, ending, seen)
        self._writer.enqueue((owner.uid, "ending"), write)
        if ending:
            reference = owner.reference
            about = Subject(
                reference.api_version, reference.kind, owner.namespace, reference.name, owner.uid
            )
            message = f"It has ended: {ending.reason.describe(ending.at)}."
            self._writer.event_once(about, "Ended", message)
