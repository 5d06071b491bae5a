"""This module serves Prometheus' /metrics. No label names a job or a user, and teams are capped."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from giveway._engine import ALLOCATED
from giveway._model.calendar import DeadlineState
from giveway._model.mig_changes import UNDER_WAY
from giveway._model.resources import ALL_MODELS, WHOLE, DeviceState, quota_total
from giveway._policy.prices import Prices
from giveway._service.listening import Address, listening
from giveway._service.monitoring import EXTERNAL, Monitoring
from giveway._service.reports import gpus_of_binding
from giveway._store.ledger.rows import VerdictKind

OTHER_TEAMS = "(other)"

_MAX_TEAM_LABELS = 200
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_RUNNING_JOB_GAUGES = {
    "held_gpus": "GPUs that jobs hold.",
    "borrowed_gpus": "Held GPUs that are neither guaranteed nor protected.",
    "measured_gpus": "Held GPUs whose utilisation is known.",
    "used_gpus": "Measured GPUs times their utilisation.",
    "idle_gpus": "GPUs of jobs that are flagged as idle.",
    "hourly_cost": "What the held GPUs cost in an hour, at the policy's prices.",
}

_Labels = tuple[str, ...]
_Samples = Mapping[_Labels, float]


def _gauge(name: str, help_text: str, samples: _Samples, labels: Iterable[str] = ()) -> Metric:
    family = GaugeMetricFamily(f"giveway_{name}", help_text, labels=list(labels))
    for label_values, value in samples.items():
        family.add_metric(label_values, value)
    return family


class _Metrics(Collector):
    """This collector reads the engine at each scrape. A replica on standby has only `leader`."""

    def __init__(self, get_monitoring: Callable[[], Monitoring | None]) -> None:
        self._get_monitoring = get_monitoring
        self._named_teams: set[str] = set()

    def _team_label(self, team: str) -> str:
        """Return a team's label. The first teams seen keep their names, the policy's before all."""
        if len(self._named_teams) < _MAX_TEAM_LABELS:
            self._named_teams.add(team)
        return team if team in self._named_teams else OTHER_TEAMS

    def collect(self) -> Iterator[Metric]:
        monitoring = self._get_monitoring()
        leads = monitoring is not None and not monitoring.driver_info.is_shadow
        yield _gauge("leader", "1 if this server is scheduling.", {(): leads})
        if monitoring:
            yield from self._team_metrics(monitoring)
            yield from self._running_job_metrics(monitoring)
            yield from self._queue_metrics(monitoring)
            yield from self._booking_metrics(monitoring)
            yield self._deadline_metric(monitoring)
            yield from _mig_metrics(monitoring)
            yield from _server_metrics(monitoring)
            yield from _shadow_metrics(monitoring)

    def _team_metrics(self, monitoring: Monitoring) -> Iterator[Metric]:
        engine = monitoring.engine
        guarantees: _Samples = {
            (team,): quota_total(engine.policy.guarantee(team)) / WHOLE
            for team in engine.policy.teams
            if self._team_label(team) == team
        }
        yield _gauge("guaranteed_gpus", "A team's guarantee.", guarantees, ["team"])
        budgets: _Samples = {
            (team,): fraction
            for team, fraction in engine.spend_limits_used().items()
            if self._team_label(team) == team
        }
        yield _gauge(
            "budget_used_ratio", "The fraction of this month's budget spent.", budgets, ["team"]
        )

    def _running_job_metrics(self, monitoring: Monitoring) -> Iterator[Metric]:
        engine = monitoring.engine
        uses = monitoring.utilisation
        prices = Prices.of_policy(engine.policy)
        nodes = {node.name: node for node in engine.nodes()}
        totals = {name: defaultdict[_Labels, float](float) for name in _RUNNING_JOB_GAUGES}
        for view in engine.jobs():
            if view.phase not in ALLOCATED or not view.gpus:
                continue
            job = view.job
            gpus = view.gpus / WHOLE
            key = (self._team_label(job.team), EXTERNAL if view.external else view.tier)
            cost = sum(
                amount * prices.of(model).amount
                for binding in view.placement
                for model, amount in gpus_of_binding(binding, nodes.get(binding.node))
            )
            totals["held_gpus"][key] += gpus
            totals["borrowed_gpus"][key] += gpus * (engine.borrowed_fraction(job.id) or 0)
            totals["measured_gpus"][key] += gpus if job.id in uses else 0
            totals["used_gpus"][key] += gpus * uses.get(job.id, 0) / 100
            totals["idle_gpus"][key] += 0 if view.idle is None else gpus
            totals["hourly_cost"][key] += cost / WHOLE
        for name, help_text in _RUNNING_JOB_GAUGES.items():
            yield _gauge(name, help_text, totals[name], ["team", "tier"])

    def _queue_metrics(self, monitoring: Monitoring) -> Iterator[Metric]:
        now = monitoring.clock.now()
        jobs = defaultdict[_Labels, float](float)
        gpus = defaultdict[_Labels, float](float)
        longest_wait = defaultdict[_Labels, float](float)
        for group in monitoring.waiting_groups():
            key = (self._team_label(group.team), group.tier)
            jobs[key] += group.jobs
            gpus[key] += group.gpus / WHOLE
            longest_wait[key] = max(longest_wait[key], now - group.since)
        labels = ["team", "tier"]
        yield _gauge("waiting_jobs", "Jobs that wait.", jobs, labels)
        yield _gauge("waiting_gpus", "GPUs that waiting jobs ask for.", gpus, labels)
        yield _gauge("longest_wait_seconds", "The longest wait of any job.", longest_wait, labels)

    def _booking_metrics(self, monitoring: Monitoring) -> Iterator[Metric]:
        now = monitoring.clock.now()
        reserved = defaultdict[_Labels, float](float)
        unused = defaultdict[_Labels, float](float)
        in_maintenance: dict[str, set[int]] = defaultdict(set)
        in_the_way: dict[_Labels, set[str]] = {("reservation",): set(), ("maintenance",): set()}
        for booking in monitoring.engine.bookings():
            team = booking.period.team
            has_begun = booking.period.has_begun(now)
            in_the_way["reservation" if team else "maintenance",].update(booking.in_the_way)
            if team:
                key = (self._team_label(team),)
                reserved[key] += quota_total(booking.gpus) / WHOLE if has_begun else 0
                unused[key] += quota_total(booking.unused) / WHOLE
            elif has_begun:
                for name, numbers in booking.devices.items():
                    in_maintenance[name].update(numbers)
        closed = sum(
            node.devices[number].slice.size
            for node in monitoring.engine.nodes()
            for number in in_maintenance.get(node.name, ())
        )
        yield _gauge("reserved_gpus", "GPUs that are reserved for a team now.", reserved, ["team"])
        yield _gauge(
            "reserved_unused_gpus", "Reserved GPUs that their team does not use.", unused, ["team"]
        )
        yield _gauge("maintenance_gpus", "GPUs that are in maintenance now.", {(): closed / WHOLE})
        yield _gauge(
            "jobs_in_the_way",
            "Jobs that may outlast the start of a present or next period, and will not be stopped.",
            {kind: len(job_ids) for kind, job_ids in in_the_way.items()},
            ["kind"],
        )

    def _deadline_metric(self, monitoring: Monitoring) -> Metric:
        jobs = defaultdict[_Labels, float](float)
        for job, its_state in monitoring.engine.deadline_states():
            for state in DeadlineState:
                jobs[self._team_label(job.team), state.value] += state is its_state
        return _gauge("deadline_jobs", "Jobs that have a deadline.", jobs, ["team", "state"])


def _mig_metrics(monitoring: Monitoring) -> Iterator[Metric]:
    engine = monitoring.engine
    steps = [change.step for change in engine.mig_changes() if not change.has_ended]
    under_way: _Samples = {(step.value,): steps.count(step) for step in UNDER_WAY}
    yield _gauge("mig_changing_nodes", "Nodes whose MIG layout is changing.", under_way, ["step"])
    outcomes = CounterMetricFamily(
        "giveway_mig_changes", "Changes of MIG layout, by how they ended.", labels=["outcome"]
    )
    for outcome, count in engine.mig_outcomes().items():
        outcomes.add_metric([outcome.value], count)
    yield outcomes


def _server_metrics(monitoring: Monitoring) -> Iterator[Metric]:
    capacity: _Samples = {
        (model,): amount / WHOLE
        for model, amount in monitoring.engine.capacity.items()
        if model != ALL_MODELS
    }
    yield _gauge("gpus", "GPUs in the fleet.", capacity, ["model"])

    failed: _Samples = {
        (node.name,): sum(
            device.slice.size for device in node.devices if device.state is DeviceState.FAILED
        )
        / WHOLE
        for node in monitoring.engine.nodes()
        if node.devices
    }
    yield _gauge("failed_gpus", "GPUs that have failed.", failed, ["node"])

    twice: _Samples = {(): monitoring.driver_info.devices_allocated_twice()}
    yield _gauge("devices_allocated_twice", "Devices that two DRA claims both have.", twice)

    decisions = CounterMetricFamily(
        "giveway_decisions", "Decisions made.", labels=["action", "reason"]
    )
    # These start from 0, or Prometheus would not see the first as an increase.
    counts = {("notice", "preempted"): 0, ("notice", "reclaimed"): 0} | dict(
        monitoring.decision_counts
    )
    for label_values, count in counts.items():
        decisions.add_metric(label_values, count)
    yield decisions

    failing: dict[_Labels, float] = {
        ("ledger",): bool(monitoring.ledger_writer.problem),
        ("telemetry",): bool(monitoring.telemetry_problem),
        ("webhook",): bool(monitoring.webhook and monitoring.webhook.problem),
    }
    if is_unread := monitoring.driver_info.cluster_is_unread:
        failing["cluster",] = is_unread()
    yield _gauge(
        "failing", "1 if that part has a problem, which 'giveway status' names.", failing, ["part"]
    )
    refused: _Samples = {(): monitoring.driver_info.policy_is_refused()}
    yield _gauge("policy_refused", "1 if a part of the policy has been refused.", refused)


def _shadow_metrics(monitoring: Monitoring) -> Iterator[Metric]:
    is_shadow = monitoring.driver_info.is_shadow
    yield _gauge("shadow", "1 if this server only says what it would do.", {(): is_shadow})
    gpus: _Samples = {
        (kind.value,): monitoring.gpus_under_verdict[kind] / WHOLE
        for kind in VerdictKind
        if is_shadow and kind is not VerdictKind.WOKE
    }
    help_text = "In shadow mode, the GPUs of jobs that Giveway would have treated otherwise."
    yield _gauge("shadow_gpus", help_text, gpus, ["verdict"])


def serving_metrics(
    address: Address, get_monitoring: Callable[[], Monitoring | None]
) -> AbstractAsyncContextManager[object]:
    """Return a context in which /metrics is served. `get_monitoring` gives None on a standby."""
    registry = CollectorRegistry()
    registry.register(_Metrics(get_monitoring))

    async def respond(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _CONTENT_TYPE})

    application = web.Application()
    application.router.add_get("/metrics", respond)
    return listening("--metrics", address, application)
