"""A Fleet adds cards that can be cut to a story, and plays the part of their driver."""

import msgspec
from msgspec.structs import replace

from giveway._engine import (
    MigCard,
    MigNode,
    MigStrategy,
    devices_to_clear,
    mig_drain,
)
from giveway._engine.mig_layouts import cuts_for
from giveway._model import decisions
from giveway._model.mig import family_of
from giveway._model.mig_changes import MigChange, MigStep
from giveway._model.reasons import Cleared
from giveway._model.resources import WHOLE, Device, Node, Slice
from tests.engine.devices import mig_slices, profile
from tests.engine.harness import Cluster, seconds

MODEL = "H100"
FAMILY = family_of(MODEL)
PROFILES = {each.name: each for each in FAMILY.profiles}
WHOLE_CARD = Device(MODEL, memory=FAMILY.memory)
REMOVED = Device(MODEL, slice=Slice(size=0))


def cut_into(*names):
    return cuts_for([PROFILES[name] for name in names])


class Fleet(Cluster):
    """With a `strategy`, nodes change as a whole, as under mig-manager."""

    def __init__(self, *nodes, strategy=None, cpus=64, **rules):
        super().__init__()
        self.strategy = strategy and MigStrategy(strategy)
        self.cpus = cpus
        self.layouts = {f"n{number}": list(cards) for number, cards in enumerate(nodes)}
        self.slots = {name: [] for name in self.layouts}
        """As on one machine, a device's number is never used for another."""
        self.records = {}
        self.steps = []
        """Every record that was ever stored."""
        self.outcomes = []
        """How the next attempts go: None for success, words for failure, or "hang"."""
        self.policy(mig={"automatic": True, **rules})
        for name in self.layouts:
            self._publish(name)

    def slice(self, name, team="a", **traits):
        return self.submit(team, device_request=profile(name), **traits)

    def profiles(self, node="n0"):
        return [each and sorted(cut.profile for cut in each) for each in self.layouts[node]]

    def planned(self):
        return [each for each in self.steps if each.step is MigStep.PLANNED]

    def cleared(self):
        notices = (each for each in self.decisions if isinstance(each, decisions.GiveNotice))
        return [self.jobs[each.job_id] for each in notices if isinstance(each.reason, Cleared)]

    def wait(self, span):
        """While nothing is changing, a long wait has fewer reviews."""
        end = self.now + seconds(span)
        idle_step = 60 if seconds(span) <= 1800 else 600
        while self.now < end:
            is_changing = any(not each.has_ended for each in self.records.values())
            self.advance(min(60 if is_changing else idle_step, end - self.now))
            self.review()
        return self

    def review(self):
        for change in list(self.records.values()):
            if change.step in (MigStep.CUTTING, MigStep.REVERTING):
                self._attempt(change)
        for change in self.auditor.review_mig(self.now, self.survey(), self.records):
            self.store(change)
        if self.engine.has_news:
            self.send()

    def survey(self):
        return [self._describe(name) for name in self.layouts]

    def store(self, change):
        self.records[change.node] = msgspec.json.decode(msgspec.json.encode(change), type=MigChange)
        self.steps.append(change)
        self._set_drains()
        self.send()

    def _attempt(self, change):
        outcome = self.outcomes[0] if self.outcomes else None
        if outcome == "hang":
            return
        del self.outcomes[:1]
        touched = set(self._devices_of(change))
        for story in self.jobs.values():
            on_node = (each for each in story.placement if each.node == change.node)
            assert not any(touched & {*each.devices} for each in on_node), "a job's GPU was cut"
        for card in change.cards:
            layout = card.after if change.step is MigStep.CUTTING else card.before
            # A failure leaves only the slices that were not to be touched.
            self.layouts[change.node][card.number] = tuple(card.kept) if outcome else layout
        self._publish(change.node)
        self.store(change.after_attempt(self.now + self.date_ahead, outcome))

    def _devices_of(self, change):
        if self.strategy:
            return range(max(1, len(self.slots[change.node])))
        return devices_to_clear(change, self._describe(change.node))

    def _set_drains(self):
        drains = {}
        for change in self.records.values():
            drains |= mig_drain(change, self._devices_of(change))
        if drains != self.drains:
            self.drains = drains
            self.auditor.set_drains(drains)

    def _publish(self, name):
        present = [
            (number, cut)
            for number, layout in enumerate(self.layouts[name])
            for cut in ([None] if layout is None else layout)
        ]
        old = [] if self.strategy else self.slots[name]
        slots = [each if each in present else None for each in old]
        self.slots[name] = slots + [each for each in present if each not in slots]
        devices = (
            REMOVED if not slot else mig_slices(slot[1].profile)[0] if slot[1] else WHOLE_CARD
            for slot in self.slots[name]
        )
        self._set_drains()
        self.set_node(Node(name, tuple(devices), self.cpus * WHOLE))

    def _describe(self, name):
        cards = []
        for number, layout in enumerate(self.layouts[name]):
            card = MigCard(MODEL, None if layout is None else tuple(cut.profile for cut in layout))
            if not self.strategy:
                cuts = [None] if layout is None else layout
                devices = tuple(self.slots[name].index((number, cut)) for cut in cuts)
                starts = tuple(cut.start for cut in layout or ())
                card = replace(card, devices=devices, starts=starts)
            cards.append(card)
        return MigNode(name, tuple(cards), self.strategy)
