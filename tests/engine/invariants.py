"""This module checks the invariants from outside the engine.

The auditor keeps its own accounts from events and decisions alone, and works out quota classes by
the plain reading of the rules, so that it shares no arithmetic with the engine.
"""

from collections import Counter

from msgspec.structs import replace

from giveway._engine import Engine, Phase
from giveway._engine.base.reservation import RESTART, STARVATION
from giveway._model import decisions, events, reasons
from giveway._model.constraints import NODE_NAME
from giveway._model.job import Checkpointing
from giveway._model.resources import ALL_MODELS, UNPARTITIONED, WHOLE, DeviceState, SharingMode
from tests.engine.calendar_invariants import CalendarAuditor
from tests.engine.claims import check_claims
from tests.engine.gate_invariants import GateAuditor
from tests.engine.twin import forget_caches

OTHER_LIMITS = ("cpu_limit", "memory_limit", "job_limit")


class Auditor:
    """An Auditor passes events on to an engine, and checks the decisions that come back."""

    def __init__(self, engine):
        self.engine = engine
        self.twin = Engine(engine.policy)
        self.nodes = {}
        self.jobs = {}
        self.held = {}
        self.protected = set()
        self.external = set()
        self._told = set()
        self._gates = GateAuditor()
        self._calendar = CalendarAuditor()

    def set_policy(self, now, policy):
        made = self.engine.set_policy(now, policy)
        assert made == self.twin.set_policy(now, policy), "the same events gave other decisions"
        self.protected = {j for j in self.protected if self._tier_protects(self.jobs[j].tier)}
        return self._check(now, made)

    def review_mig(self, now, nodes, stored):
        changes = self.engine.review_mig(now, nodes, stored)
        assert changes == self.twin.review_mig(now, nodes, stored), "another layout was chosen"
        return changes

    def set_drains(self, drains):
        self.engine.set_drains(drains)
        self.twin.set_drains(drains)

    def handle(self, now, batch):
        made = self.engine.handle(now, batch)
        forget_caches(self.twin)
        assert made == self.twin.handle(now, batch), "the same events gave other decisions"
        for event in batch:
            self._note(event)
            self._gates.note(event)
        return self._check(now, made)

    def _tier_protects(self, name):
        tier = self.engine.policy.tier(name)
        return tier is not None and tier.protected

    def _note(self, event):
        match event:
            case events.NodeChanged(node):
                # The engine keeps each device with an id at the index that it first had.
                is_named = any(device.id for device in node.devices)
                known = (
                    each for each in self.engine.nodes() if is_named and each.name == node.name
                )
                self.nodes[node.name] = next(known, node)
            case events.NodeRemoved(name):
                del self.nodes[name]
            case events.Submitted(job):
                self.jobs[job.id] = job
            case events.Adopted(job, placement):
                self.jobs[job.id], self.held[job.id] = job, placement
                if event.external:
                    self.external.add(job.id)
                if event.protected:
                    self.protected.add(job.id)
            case events.JobUpdated(job_id, tier) if not self._tier_protects(tier):
                self.protected.discard(job_id)
            case events.RunEnded(job_id) | events.JobRemoved(job_id):
                self.held.pop(job_id, None)
                self.protected.discard(job_id)

    def _check(self, now, made):
        for decision in made:
            assert decision.reason.describe(now)
            if isinstance(decision, decisions.Enqueue):
                # It is the newest job now, and may be a task that has just been made.
                self.jobs.pop(decision.job_id, None)
                self.jobs[decision.job_id] = self.engine.job(decision.job_id).job
            elif isinstance(decision, decisions.Start):
                self._check_start(decision)
            elif isinstance(decision, decisions.Promote):
                self.jobs[decision.job_id] = self.jobs[decision.job_id].promoted_to(
                    decision.reason.tier
                )
            elif isinstance(decision, decisions.CancelEviction):
                self.protected.discard(decision.job_id)
            elif isinstance(decision, decisions.Protect):
                self.protected.add(decision.job_id)
            elif isinstance(decision, decisions.GiveNotice | decisions.Stop):
                self._check_eviction(decision)
        self._gates.check(now, made, self.engine)
        wake = self.engine.next_wake()
        assert wake is None or wake > now, "a wake-up in the past would spin the driver"
        views = {job_id: view for job_id in self.jobs if (view := self.engine.job(job_id))}
        self._check_preemptors_fit(made, views)
        self._calendar.check(now, made, views, self.engine)
        self._check_quota_classes(views)
        self._check_nothing_waits_needlessly(views)
        return made

    def _usage(self, placement):
        usage = Counter()
        for binding in placement:
            for card, share in binding.shares_by_device():
                usage[ALL_MODELS] += share
                usage[self.nodes[binding.node].devices[card].model] += share
        return usage

    def _check_fits(self, placement, beside):
        for binding in placement:
            node = self.nodes[binding.node]
            here = [s for other in [placement, *beside] for s in other if s.node == binding.node]
            for card in binding.devices:
                assert node.devices[card].state is DeviceState.OPEN, "placed on a closed card"
                assert binding.claimed or node.devices[card].slice == binding.task.slice, (
                    "placed on another kind of device"
                )
                shares = sum(dict(s.shares_by_device()).get(card, 0) for s in here)
                assert shares <= node.devices[card].slice.size, "card full"
            assert not binding.task.cpu or sum(s.task.cpu for s in here) <= node.cpu
            assert not binding.task.memory or sum(s.task.memory for s in here) <= node.memory
            for name, _ in binding.task.extended:
                used = sum(dict(s.task.extended).get(name, 0) for s in here)
                assert used <= dict(node.extended).get(name, 0), f"too little {name}"
            if binding.task.claims:
                check_claims(node, binding, here)
            self._check_apart(binding, [s for other in [placement, *beside] for s in other])

    def _check_apart(self, binding, everyone):
        def domain(of, key):
            return {**dict(self.nodes[of.node].labels), NODE_NAME: of.node}.get(key)

        others = list(everyone)
        others.remove(binding)
        for other in others if binding.task.constraints else ():
            for one, two in ((binding, other), (other, binding)) if other.task.constraints else ():
                for term in one.task.constraints.anti_affinity:
                    named = dict(two.task.constraints.labels)["app"] in term.requirements[0].values
                    together = (
                        domain(one, term.topology_key) == domain(two, term.topology_key) is not None
                    )
                    assert not (named and together), "placed beside a job that it must avoid"

    def _check_device_request(self, binding):
        wanted, device_slice = binding.task.device_request, binding.task.slice
        if device_slice != UNPARTITIONED and not binding.claimed:
            assert SharingMode.MIG in wanted.modes or not device_slice.profile, (
                "on a MIG slice, unasked"
            )
            assert SharingMode.REPLICA in wanted.modes or device_slice.replicas == 1, (
                "on a time-slice, unasked"
            )
        for card in binding.devices if wanted else ():
            memory = self.nodes[binding.node].devices[card].memory
            assert memory * binding.task.share >= wanted.memory * device_slice.size, (
                "too little GPU memory"
            )

    def _check_start(self, start):
        job, placement, policy = self.jobs[start.job_id], start.placement, self.engine.policy
        request = job.request
        assert job.id not in self.held, "started twice"
        tasks = Counter(binding.task.as_requested() for binding in _minimum_of(job, placement))
        assert tasks == Counter(request.tasks), "half a gang"
        assert not job.max_devices or len(placement[0].devices) <= job.max_devices
        for binding in placement:
            self._check_device_request(binding)
        if label := request.topology and request.topology.required:
            domains = {dict(self.nodes[s.node].labels).get(label) for s in placement if s.devices}
            assert len(domains) <= 1, "spread over several domains"
            assert None not in domains
        assert all(len(set(s.devices)) == s.task.devices or s.task.gpus_in_all for s in placement)
        assert not request.one_per_node or len({s.node for s in placement}) == len(placement)
        usage = self._usage(placement)
        assert not request.models or usage.keys() <= {ALL_MODELS, *request.models}
        self._check_fits(placement, self.held.values())
        self.held[job.id] = placement
        self._check_limits(job, self.held)
        for team in policy.ancestors(job.team):
            members = [j for j in self.held if team in policy.ancestors(self.jobs[j].team)]
            cap = policy.team(team).protected
            if start.reason.quota_class == "protected" and cap is not None:
                staying = [j for j in members if self.engine.job(j).phase is Phase.RUNNING]
                protected = [j for j in staying if j in self.protected] + [job.id]
                least = (_minimum_of(self.jobs[j], self.held[j]) for j in protected)
                assert sum(self._usage(each)[ALL_MODELS] for each in least) <= cap, "past its cap"
        if start.reason.quota_class == "protected":
            self.protected.add(job.id)

    def _charge(self, job, placement):
        charge = self._usage(placement)
        charge["cpu_limit"] = sum(binding.task.cpu for binding in placement)
        charge["memory_limit"] = sum(binding.task.memory for binding in placement)
        charge["job_limit"] = not (job.replica_of or job.completes_gang or job.id in self.external)
        return charge

    def _check_limits(self, job, placements, *, only_its_users=False):
        """With these jobs placed, one of them must pass no limit of which it takes any."""
        policy = self.engine.policy
        holders = [(policy.user(job.user), lambda other: other.user == job.user)]
        for team in () if only_its_users else policy.ancestors(job.team):
            holders.append(
                (policy.team(team), lambda other, team=team: team in policy.ancestors(other.team))
            )
        own = self._charge(job, placements[job.id])
        for rules, counts in holders:
            others = {key: getattr(rules, key, None) for key in OTHER_LIMITS}
            for key, most in (rules.limit | others).items():
                if most is not None and own[key]:
                    jobs = filter(counts, map(self.jobs.get, placements))
                    used = sum(self._charge(each, placements[each.id])[key] for each in jobs)
                    assert used <= most, f"{job.id} is past a limit on {key}"

    def _check_reservations_are_within_users_limits(self, staying):
        for job_id, reservation in self.engine._state.reservations[STARVATION].items():
            job = self.jobs[job_id]
            if len(reservation.models) > 1:
                continue  # A job that mixes models learns of a limit on one only at its next try.
            if reservation.placement:
                self._check_limits(
                    job, staying | {job_id: reservation.placement}, only_its_users=True
                )
            else:
                assert not isinstance(self.engine.job(job_id).reason, reasons.AtUserLimit)

    def _check_eviction(self, decision):
        assert decision.job_id in self.held
        assert decision.job_id not in self.external, "stopped a job that is not ours"
        if isinstance(decision.reason, reasons.Preempted | reasons.Cleared):
            assert decision.job_id not in self.protected, "preempted a protected job"
            job = self.jobs[decision.job_id]
            assert job.preemptible or job.yields_to_guarantees
        if isinstance(decision.reason, reasons.Preempted):
            assert self.jobs[decision.reason.preemptor].may_preempt
            if isinstance(decision, decisions.GiveNotice) and decision.job_id not in self._told:
                self._check_not_spared(decision.job_id, decision.reason.preemptor)

    def _check_not_spared(self, victim_id, preemptor_id):
        victim = self.jobs[victim_id]
        policy = self.engine.policy
        if victim.replica_of:
            return
        assert policy.preemption.enabled, "preempted with preemption off"
        saves = victim.comes_back and victim.checkpointing != Checkpointing()
        if policy.preemption.victims != "any" and not saves:
            tiers = [tier.name for tier in policy.tiers]
            lower, higher = (self.engine.job(each).tier for each in (victim_id, preemptor_id))
            assert tiers.index(lower) > tiers.index(higher), "preempted a job that is spared"

    def _check_preemptors_fit(self, made, views):
        staying = {
            job_id: view.placement
            for job_id, view in views.items()
            if view.phase in (Phase.NOMINATED, Phase.RUNNING, Phase.STUCK)
        }
        for job_id, placement in staying.items():
            if views[job_id].phase is Phase.NOMINATED:
                self._check_fits(placement, [p for j, p in staying.items() if j != job_id])
                assert views[job_id].reason.leaving, "a preemptor waits for nobody"
        self._check_reservations_are_within_users_limits(staying)
        noticed = [d for d in made if isinstance(d, decisions.GiveNotice)]
        for notice in noticed:
            if isinstance(notice.reason, reasons.Preempted) and notice.job_id not in self._told:
                assert notice.reason.preemptor in staying, "evicted for a job that has no place"
                self._check_limits(self.jobs[notice.reason.preemptor], staying)
                if notice.reason.cause is reasons.PreemptionReason.CONSOLIDATION:
                    assert self.jobs[notice.job_id].checkpointing.on_notice
                    assert notice.job_id in self.engine._state.reservations[RESTART], (
                        "moved, with nowhere to go"
                    )
        self._told = {j for j, view in views.items() if view.phase is Phase.STOPPING}

    def _check_quota_classes(self, views):
        policy = self.engine.policy
        if any(team.lending_limit and team.parent for team in policy.teams.values()):
            return
        tiers = [tier.name for tier in policy.tiers]
        placed = [view for view in views.values() if view.quota_class not in (None, "spare")]
        if self.engine._state.reservations[RESTART]:
            return  # A place that is kept for a job counts against its guarantee.

        def order(view):
            first = view.quota_class == "protected" or view.job.id in self.external
            tier = view.job.tier if view.job.tier in tiers else policy.default_tier
            saves = view.job.checkpointing
            saving = 2 * saves.on_notice + bool(saves.interval) if view.job.comes_back else 0
            by_saving = policy.preemption.guarantee_order == "unsaved-first"
            return (not first, tiers.index(tier), saving * by_saving, view.job.ages_from)

        guaranteed = {}
        for team in sorted(policy.teams, key=lambda name: -len(policy.ancestors(name))):
            members = [view for view in placed if team in policy.ancestors(view.job.team)]
            spent = sum((guaranteed.get(view.job.id, Counter()) for view in members), Counter())
            guarantee = policy.guarantee(team)
            for view in sorted(members, key=order):
                usage = self._usage(_minimum_of(view.job, view.placement))
                keys = {ALL_MODELS} if ALL_MODELS in guarantee else usage.keys() - {ALL_MODELS}
                fits = all(spent[key] + usage[key] <= guarantee.get(key, 0) for key in keys)
                if usage and fits and view.job.id not in guaranteed:
                    guaranteed[view.job.id] = usage
                    spent += usage
        for view in placed:
            if view.quota_class != "protected":
                assert (view.quota_class == "guaranteed") == (view.job.id in guaranteed), view

    def _check_nothing_waits_needlessly(self, views):
        """A job that says it has no room must really have none."""
        no_room = (reasons.InsufficientGpus, reasons.Fragmented, reasons.ShortOfCpuOrMemory)
        state = self.engine._state
        everyone = [*views.values(), *state.reservations[RESTART].values()]
        taken = [binding for each in everyone for binding in each.placement]
        for view in views.values():
            request = view.job.request
            if (
                not isinstance(view.reason, no_room)
                or len(request.tasks) > 1
                or request.tasks[0] != request.tasks[0].shape()
                or request.topology
            ):
                continue
            if state.reservations[STARVATION]:
                continue
            if state.quotas.is_limited(state.jobs[view.job.id]) or state.queue.urgent_teams:
                continue
            booked = {name for booking in self.engine.bookings() for name in booking.devices}
            for node in (node for node in self.nodes.values() if node.name not in booked):
                here = [binding for binding in taken if binding.node == node.name]
                assert not _has_room(node, here, request), f"{view.job.id} fits {node.name}"


def _minimum_of(job, placement):
    if not job.max_devices:
        return placement
    [binding], least = placement, job.request.tasks[0].devices
    return (
        replace(
            binding, devices=binding.devices[:least], task=replace(binding.task, devices=least)
        ),
    )


def _has_room(node, bindings, request):
    task = request.tasks[0]
    free = Counter(
        card.model
        for number, card in enumerate(node.devices)
        if card.state is DeviceState.OPEN
        and card.slice == UNPARTITIONED
        and (not request.models or card.model in request.models)
        and sum(binding.task.share for binding in bindings if number in binding.devices)
        + task.share
        <= WHOLE
    )
    return (
        max(free.values(), default=0) >= task.devices
        and sum(binding.task.cpu for binding in bindings) + task.cpu <= node.cpu
        and sum(binding.task.memory for binding in bindings) + task.memory <= node.memory
    )
