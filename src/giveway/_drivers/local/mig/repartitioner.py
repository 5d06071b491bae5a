"""This module follows the engine's rule for MIG layouts, and makes them through NVML.

The rule moves a change from step to step. Each step is stored before a GPU is touched, and making
a layout twice does no harm, so the next server carries on from wherever this one is killed.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping

from msgspec.structs import replace

from giveway._drivers.local.host.machine import NODE, Machine, Slot
from giveway._drivers.local.mig import cards
from giveway._drivers.local.mig.records import stored_mig_records
from giveway._drivers.local.runs.run import SupervisedRun
from giveway._drivers.local.state.journal import Journal
from giveway._engine import MigNode, devices_to_clear, mig_drain
from giveway._model.mig_changes import CardChange, CardLayout, MigChange, MigStep, show_layout
from giveway._policy.schema import CalendarEntry
from giveway._protocol.home import Home
from giveway._protocol.run_files import boot_id
from giveway._service.loop import LiveLoop
from giveway._sources.nvml.partitioning import partition
from giveway._sources.nvml.reader import Nvml

log = logging.getLogger(__name__)

_REVIEW_EVERY = 0.5
_AFTER_A_REBOOT = "Giveway after a reboot"


class Repartitioner:
    """This keeps the machine's one change of layout, and carries out the steps that touch GPUs."""

    def __init__(
        self,
        home: Home,
        machine: Machine,
        journal: Journal,
        loop: LiveLoop,
        runs: Mapping[str, SupervisedRun],
        step_with_drains: Callable[[], None],
    ) -> None:
        self._home = home
        self._machine = machine
        self._journal = journal
        self._loop = loop
        self._runs = runs
        self._step_with_drains = step_with_drains
        self._records = stored_mig_records(journal.store)
        self._boot = boot_id()
        self._reviewed: tuple[MigChange | None, bool] | None = None
        """The record that the rule last saw, and whether it could plan changes then."""
        self._touched_at_reading: int | None = None
        """How many good readings there had been when a GPU was last touched."""

    @property
    def change(self) -> MigChange | None:
        """The change that has not ended, if there is one."""
        change = self._records.change
        return None if change is None or change.has_ended or self._machine.virtual else change

    @property
    def date(self) -> float:
        return self._loop.clock.now() + self._loop.date_ahead

    def gpus(self) -> list[Slot | None]:
        """Return the GPUs as a change numbers them. None is one that has gone since it began."""
        if self.change:
            by_uuid = {gpu.device: gpu for gpu in self._machine.gpus}
            return [by_uuid.get(uuid) for uuid in self._records.gpus]
        present = (gpu for gpu in self._machine.gpus if gpu.position is not None)
        return [*sorted(present, key=lambda gpu: gpu.position or 0)]

    def node(self, *, for_the_policy: bool = False) -> MigNode:
        """Describe the GPUs. The policy does not override a mode that someone has left pending."""
        held = self._journal.held_devices()
        described = []
        for gpu in self.gpus():
            if gpu is None or (for_the_policy and gpu.reading and gpu.reading.has_pending_mode):
                described.append(cards.NOT_TO_BE_CHANGED)
            else:
                described.append(cards.card_of(self._machine, gpu, held))
        return MigNode(NODE, tuple(described))

    def drains(self) -> Mapping[str, CalendarEntry]:
        """Return the maintenance that keeps jobs off the devices that the change takes."""
        change = self.change
        if change is None:
            return {}
        # The drain begins at the plan's date, which must not lie ahead if the date is set back.
        change = replace(change, planned_at=min(change.planned_at, self.date))
        return mig_drain(change, devices_to_clear(change, self.node()))

    def jobs_misled_by(self, change: MigChange) -> list[str]:
        """Return the jobs that would run on, with numbers that the change gives to other GPUs."""
        gpus = self.gpus()
        turned_on = (card for card in change.cards if card.before is None and card.after)
        leaving = {gpu.device for card in turned_on if (gpu := gpus[card.number])}
        if not leaving:
            return []
        staying = {job: run for job, run in self._runs.items() if leaving.isdisjoint(run.devices)}
        return list(cards.jobs_with_numbers(staying))

    def begin(self, change: MigChange) -> None:
        """Take up a new change, which an admin has asked for."""
        self.keep(change.following(self._records.change))
        self.review()

    def keep(self, change: MigChange) -> None:
        """Store a change's next step, and drain what that calls for."""
        self._note(change)
        self._step_with_drains()

    def _note(self, change: MigChange) -> None:
        if not self.change:
            uuids = tuple(gpu.device for gpu in self.gpus() if gpu)
            self._update_records(gpus=uuids)
        made = dict(self._records.made)
        if change.step is MigStep.DONE:
            made |= {self._records.gpus[card.number]: card.after or () for card in change.cards}
        self._update_records(
            change=change, made={uuid: cuts for uuid, cuts in made.items() if cuts}
        )
        log.info("%s", change.describe())

    def _update_records(self, **changes: object) -> None:
        records = replace(self._records, **changes)
        if records != self._records:
            self._records = records
            self._journal.mark_changed(records.to_record())

    def problems(self) -> Iterator[str]:
        machine = self._machine
        if self._loop.engine.policy.mig.automatic and (cause := cards.lack_of_rights(machine)):
            yield f"the policy has mig.automatic, but no MIG layout can be changed: {cause}."
        for gpu in machine.served_gpus:
            if gpu.reading and gpu.reading.has_pending_mode:
                yield (
                    f"GPU {machine.slots.index(gpu)} will have MIG turned "
                    f"{'on' if gpu.slice.size else 'off'} at its next reset or reboot."
                )
        if not machine.virtual and any(not gpu.slice.size for gpu in machine.gpus):
            for job_id in cards.jobs_with_numbers(self._runs):
                yield (
                    f"job {job_id} knows its GPUs by number, and MIG changes those numbers, so a "
                    f"process that it starts may get others. To mend that: giveway requeue {job_id}"
                )

    # After a reboot.

    def follow_layouts(self) -> None:
        """Ask again for the slices that a reboot has removed, and forget any changed by hand.

        Call this between each reading and its step, so that no job takes a GPU that is to be cut.
        """
        machine = self._machine
        if self.change or not self._is_current():
            return
        has_rebooted = self._records.boot != self._boot
        made = dict(self._records.made)
        lost = []
        for number, gpu in enumerate(self.gpus()):
            if not (gpu and gpu.reading and gpu.device in made):
                continue
            present = cards.layout_of(machine, gpu)
            if has_rebooted and not present and machine.serves_all_of(gpu):
                lost.append(CardChange(number, present, made.pop(gpu.device)))
            elif not cards.has_layout(machine, gpu, made[gpu.device]):
                del made[gpu.device]
        if self._records.made:
            self._update_records(made=made, boot=self._boot)
        else:
            self._records = replace(self._records, boot=self._boot)
        if lost:
            change = MigChange(
                node=NODE,
                cards=tuple(lost),
                planned_at=self.date,
                by=_AFTER_A_REBOOT,
                step=MigStep.PLANNED if self._loop.steps else MigStep.CLEARING,
                step_at=self.date,
            )
            self._note(change.following(self._records.change))

    def _is_current(self) -> bool:
        """Say whether the machine has been read since a GPU was last touched."""
        machine = self._machine
        return bool(machine.cards) and machine.readings != self._touched_at_reading

    # The rule's steps.

    async def run(
        self, nvml: Nvml, read_gpus: Callable[[], Awaitable[None]], is_stored: Callable[[], bool]
    ) -> None:
        """Follow the rule until cancelled. `read_gpus` brings the engine's devices up to date."""
        attempted: MigChange | None = None
        attempt: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                self.review()
                change = self.change
                if attempt and change != attempted:
                    attempt.cancel()  # It has ended, or else its deadline has passed.
                    attempt = None
                is_due = change and change.step in (MigStep.CUTTING, MigStep.REVERTING)
                if change and is_due and not attempt and is_stored():
                    attempted = change
                    attempt = tasks.create_task(self._attempt(change, nvml, read_gpus))
                await asyncio.sleep(_REVIEW_EVERY)

    def review(self) -> None:
        """Let the rule plan a change, or move the present one on."""
        engine = self._loop.engine
        last = self._records.change
        is_automatic = engine.policy.mig.automatic and not cards.lack_of_rights(self._machine)
        if not (is_automatic or self.change) and self._reviewed == (last, False):
            return
        change = self.change
        if change and change.step is MigStep.BROKEN and self._is_as_before(change):
            self.keep(change.after_attempt(self.date, None))
        while True:
            last = self._records.change
            is_needed = is_automatic or self.change
            nodes = [self.node(for_the_policy=not self.change)] if is_needed else []
            moved = engine.review_mig(self._loop.clock.now(), nodes, {NODE: last} if last else {})
            if not moved:
                break
            [change] = moved
            if not self.change and (misled := self.jobs_misled_by(change)):
                change = change.called_off(
                    self.date, f"job {misled[0]} knows its GPUs by number, which MIG would change"
                )
            self.keep(change)
        self._reviewed = last, is_automatic
        if engine.has_news:
            self._loop.wakeup.set()

    def _is_as_before(self, change: MigChange) -> bool:
        gpus = self.gpus()
        return self._is_current() and all(
            (gpu := gpus[card.number]) and cards.has_layout(self._machine, gpu, card.before)
            for card in change.cards
        )

    async def _attempt(
        self, change: MigChange, nvml: Nvml, read_gpus: Callable[[], Awaitable[None]]
    ) -> None:
        """Make the layouts that a step wants, see that they are there, and store the outcome."""
        is_going_back = change.step is MigStep.REVERTING
        gpus = self.gpus()
        wanted = {
            card.number: card.before if is_going_back else card.after for card in change.cards
        }
        failures: dict[int, str] = {}
        async with nvml.released():
            self._touched_at_reading = self._machine.readings
            for number, layout in wanted.items():
                if failure := await self._make(gpus[number], layout):
                    failures[number] = failure
                    if not is_going_back:
                        break
        await read_gpus()
        # What counts is what the GPUs have: a call that failed on the way back may have been idle.
        if is_going_back and self._is_as_before(change):
            failures = {}
        for number, layout in wanted.items():
            if not failures and (failure := self._difference(gpus[number], layout)):
                failures[number] = failure
        if self.change == change:
            problems = [f"GPU {number}: {failure}" for number, failure in failures.items()]
            self.keep(change.after_attempt(self.date, "; ".join(problems) or None))

    async def _make(self, gpu: Slot | None, layout: CardLayout) -> str | None:
        if gpu is None:
            return "it is no longer listed"
        # NVML would remove the slice of a job that has yet to open it, or is between two programs.
        lost = {slot.device for slot in cards.slots_lost(self._machine, gpu, layout)}
        for job_id, run in self._journal.runs.items():
            if not lost.isdisjoint(run.devices):
                return f"job {job_id} runs there"
        placed = [(profile, start) for profile, start in layout or () if start is not None]
        if len(placed) < len(layout or ()):
            return "NVML has not said where its slices are"
        return await partition(gpu.device, None if layout is None else placed, self._home.mig_lock)

    def _difference(self, gpu: Slot | None, layout: CardLayout) -> str | None:
        if not (self._is_current() and gpu and gpu.reading):
            return "it could not be read afterwards"
        if cards.has_layout(self._machine, gpu, layout):
            return None
        return f"NVML reports it as {show_layout(cards.layout_of(self._machine, gpu))} afterwards"
