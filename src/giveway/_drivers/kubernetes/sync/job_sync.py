"""Telling the engine how its picture of the jobs differs from the cluster."""

from collections.abc import Iterable, Iterator

from giveway._drivers.kubernetes.sync.desired_jobs import DesiredJob
from giveway._drivers.kubernetes.sync.gangs import Divider
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._engine import Timers
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.events import (
    Adopted,
    CheckpointStatsChanged,
    Event,
    JobRemoved,
    Snoozed,
    StopRequested,
)
from giveway._model.reasons import BrokenGang


class JobSync:
    def __init__(self) -> None:
        self.told: dict[str, DesiredJob] = {}
        self.groups: dict[str, PodGroup] = {}
        self.timers: Timers[PodGroup] = Timers()
        self._to_repeat: set[str] = set()

    def repeat_for(self, members: Iterable[PodInfo]) -> None:
        """Have their jobs told again, even if they look the same."""
        self._to_repeat.update(member.job_id for member in members if member.job_id)

    def news(
        self, groups: Iterable[PodGroup], divider: Divider, *, stop_broken: bool
    ) -> list[Event]:
        before: list[str] = []
        pictures: dict[str, DesiredJob] = {}
        broken: list[str] = []
        for group in groups:
            division = divider.divide(group)
            before += group.job_ids
            group.job_ids = tuple(picture.event.job.id for picture in division.pictures)
            pictures.update(zip(group.job_ids, division.pictures, strict=True))
            self.groups.update(dict.fromkeys(group.job_ids, group))
            broken += division.broken if stop_broken else ()
            self.timers.set(group, min(division.look_again, default=None))
        withdrawn = [job_id for job_id in dict.fromkeys(before) if job_id not in pictures]
        changed = {
            job_id: picture.event
            for job_id, picture in pictures.items()
            if job_id in self._to_repeat
            or job_id not in self.told
            or self.told[job_id].event != picture.event
        }
        others = [
            event
            for job_id, picture in pictures.items()
            for event in _other_news(picture, None if job_id in changed else self.told[job_id])
        ]
        for job_id in withdrawn:
            del self.told[job_id], self.groups[job_id]
        self.told.update(pictures)
        self._to_repeat.clear()
        return [
            *map(JobRemoved, withdrawn),
            *sorted(changed.values(), key=lambda event: not isinstance(event, Adopted)),
            *others,
            *(StopRequested(job_id, BrokenGang()) for job_id in broken),
        ]


def _other_news(picture: DesiredJob, told: DesiredJob | None) -> Iterator[Event]:
    """`told` is None for a job that the engine is to meet anew."""
    if picture.saving != (told.saving if told else NO_CHECKPOINTS):
        yield CheckpointStatsChanged(picture.event.job.id, picture.saving)
    if picture.saved and picture.saved != (told and told.saved):
        yield picture.saved
    if picture.snoozed_until != (told.snoozed_until if told else 0):
        yield Snoozed(picture.event.job.id, picture.snoozed_until)
