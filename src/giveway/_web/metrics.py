"""Prometheus' /metrics. No label names a job or a user, and teams are bounded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from giveway._engine import ALLOCATED
from giveway._model.resources import ALL_MODELS, WHOLE, quota_total
from giveway._policy.prices import Prices
from giveway._service.listening import Address, listening
from giveway._service.monitoring import EXTERNAL, Monitoring

OTHER_TEAMS = "(other)"

_MOST_TEAMS = 200
_TEXT = "text/plain; version=0.0.4; charset=utf-8"

_Values = Mapping[tuple[str, ...], float]


def _gauge(name: str, meaning: str, values: _Values, labels: Iterable[str] = ()) -> Metric:
    family = GaugeMetricFamily(f"giveway_{name}", meaning, labels=list(labels))
    for key, value in values.items():
        family.add_metric(key, value)
    return family


class _Metrics(Collector):
    def __init__(self, leader: Callable[[], Monitoring | None]) -> None:
        self._leader = leader
        self._named: set[str] = set()

    def _label(self, team: str) -> str:
        """The first to be seen keep their names, and those of the policy are seen first."""
        if len(self._named) < _MOST_TEAMS:
            self._named.add(team)
        return team if team in self._named else OTHER_TEAMS

    def collect(self) -> Iterator[Metric]:
        overseer = self._leader()
        yield _gauge("leader", "1 if this server is scheduling.", {(): overseer is not None})
        if overseer:
            yield from self._of_teams(overseer)
            yield from self._of_holders(overseer)
            yield from self._of_the_queue(overseer)
            yield from _of_the_server(overseer)

    def _of_teams(self, overseer: Monitoring) -> Iterator[Metric]:
        engine = overseer.engine
        own = [team for team in engine.policy.teams if self._label(team) == team]
        guarantees: _Values = {(t,): quota_total(engine.policy.guarantee(t)) / WHOLE for t in own}
        yield _gauge("guaranteed_gpus", "A team's guarantee.", guarantees, ["team"])
        budgets: _Values = {
            (t,): part for t, part in engine.spend_limits_used().items() if self._label(t) == t
        }
        yield _gauge(
            "budget_used_ratio", "The part of this month's budget that has gone.", budgets, ["team"]
        )

    def _of_holders(self, overseer: Monitoring) -> Iterator[Metric]:
        engine, uses = overseer.engine, overseer.utilisation
        prices = Prices.of_policy(engine.policy)
        models = {node.name: node.devices[0].model for node in engine.nodes() if node.devices}
        sums = {name: defaultdict[tuple[str, ...], float](float) for name in _OF_HOLDERS}
        for view in engine.jobs():
            if view.phase not in ALLOCATED or not view.gpus:
                continue
            job, gpus = view.job, view.gpus / WHOLE
            key = (self._label(job.team), EXTERNAL if view.external else view.tier)
            cost = sum(
                s.task.gpus * prices.of(models.get(s.node, "")).amount for s in view.placement
            )
            amounts = (
                gpus,
                gpus * (engine.borrowed_fraction(job.id) or 0),
                gpus * (job.id in uses),
                gpus * uses.get(job.id, 0) / 100,
                gpus * (view.idle is not None),
                cost / WHOLE,
            )
            for name, amount in zip(_OF_HOLDERS, amounts, strict=True):
                sums[name][key] += amount
        for name, meaning in _OF_HOLDERS.items():
            yield _gauge(name, meaning, sums[name], ["team", "tier"])

    def _of_the_queue(self, overseer: Monitoring) -> Iterator[Metric]:
        jobs, gpus = Counter[tuple[str, ...]](), defaultdict[tuple[str, ...], float](float)
        longest, now = defaultdict[tuple[str, ...], float](float), overseer.clock.now()
        for view, count in overseer.engine.waiting():
            key = (self._label(view.job.team), view.tier)
            jobs[key] += count
            gpus[key] += count * view.gpus / WHOLE
            longest[key] = max(longest[key], now - view.waiting_since)
        labels = ["team", "tier"]
        yield _gauge("waiting_jobs", "Jobs that wait.", jobs, labels)
        yield _gauge("waiting_gpus", "GPUs that they ask for.", gpus, labels)
        yield _gauge(
            "longest_wait_seconds", "The wait of the one that has waited longest.", longest, labels
        )


_OF_HOLDERS = {
    "held_gpus": "GPUs that jobs hold.",
    "borrowed_gpus": "Those of them beyond any guarantee.",
    "measured_gpus": "Those whose use is known.",
    "used_gpus": "Measured GPUs times their utilisation.",
    "idle_gpus": "Those of jobs that are flagged as idle.",
    "hourly_cost": "What the held GPUs cost in an hour, at the policy's prices.",
}


def _of_the_server(overseer: Monitoring) -> Iterator[Metric]:
    capacity: _Values = {
        (m,): n / WHOLE for m, n in overseer.engine.capacity.items() if m != ALL_MODELS
    }
    yield _gauge("gpus", "GPUs in the fleet.", capacity, ["model"])
    decisions = CounterMetricFamily(
        "giveway_decisions", "Decisions made.", labels=["action", "reason"]
    )
    # From 0, or Prometheus would not see the first as an increase.
    for key, count in (
        {("notice", "preempted"): 0, ("notice", "reclaimed"): 0} | dict(overseer.decision_counts)
    ).items():
        decisions.add_metric(key, count)
    yield decisions
    parts = {
        ("ledger",): overseer.ledger_writer.problem,
        ("telemetry",): overseer.telemetry_problem,
        ("webhook",): overseer.webhook and overseer.webhook.problem,
    }
    failing: _Values = {part: bool(problem) for part, problem in parts.items()}
    yield _gauge(
        "failing", "1 if that part has a problem, which 'giveway status' names.", failing, ["part"]
    )


def serving_metrics(
    address: Address, leader: Callable[[], Monitoring | None]
) -> AbstractAsyncContextManager[object]:
    registry = CollectorRegistry()
    registry.register(_Metrics(leader))

    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _TEXT})

    application = web.Application()
    application.router.add_get("/metrics", answer)
    return listening("--metrics", address, application)
