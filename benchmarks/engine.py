"""The engine at the size of a large fleet: python benchmarks/engine.py [churn|gang]

The jobs are invented. A driver's own work is not in the times.
"""

import heapq
import itertools
import random
import resource
import statistics
import sys
import time

from giveway._cli.main import _set_up_process
from giveway._engine import Engine
from giveway._model.decisions import CancelEviction, GiveNotice, Start
from giveway._model.events import NodeChanged, RunEnded, Submitted
from giveway._model.job import Checkpointing, Job
from giveway._model.resources import ALL_MODELS, WHOLE, Device, Node, Request, Task
from giveway._policy.schema import Policy, Preemption, Team

SIZES = {1: 50, 2: 15, 4: 12, 8: 15, 16: 5, 32: 2, 64: 1}
TIERS = {"critical": 2, "standard": 58, "experiment": 40}
HABITS = [Checkpointing(on_notice=True), Checkpointing(interval=1800), Checkpointing()]
SAVE_TIME = 30


def demand_of(gpus):
    return Request((Task(min(gpus, 8)),) * max(1, gpus // 8))


def engine_with(nodes, policy):
    engine = Engine(policy)
    engine.handle(0, [NodeChanged(Node(f"n{n}", (Device("H100"),) * 8)) for n in range(nodes)])
    return engine


class Churn:
    """Jobs end at random, and each is replaced by an arrival, so the queue keeps its length."""

    def __init__(self, nodes, teams, preemption):
        share = {ALL_MODELS: nodes * 8 // teams * WHOLE * 3 // 4}
        rules = {f"t{n}": Team(guarantee=share, protected=16 * WHOLE) for n in range(teams)}
        self.engine, self.teams = (
            engine_with(nodes, Policy(teams=rules, preemption=preemption)),
            list(rules),
        )
        self.draw, self.serials, self.now = random.Random(1), itertools.count(), 0.0
        self.due, self.ends = [], {}

    def arrival(self):
        draw, team = self.draw, self.draw.choice(self.teams)
        [gpus], [tier] = (draw.choices(list(by), list(by.values())) for by in (SIZES, TIERS))
        job = Job(
            id=str(next(self.serials)),
            team=team,
            user=f"{team}-{draw.randrange(5)}",
            tier=tier,
            request=demand_of(gpus),
            submitted_at=self.now,
            checkpointing=draw.choice(HABITS),
        )
        return Submitted(job)

    def handle(self, events):
        began = time.perf_counter()
        decisions = self.engine.handle(self.now, events)
        took = time.perf_counter() - began
        for each in decisions:
            if isinstance(each, Start | CancelEviction | GiveNotice):
                stops = isinstance(each, GiveNotice)
                at = self.now + (SAVE_TIME if stops else self.draw.expovariate(1 / 14_400))
                self.ends[each.job_id] = (at, each.job_id, stops)
                heapq.heappush(self.due, self.ends[each.job_id])
        return took

    def times(self):
        """Of each event: an end, an arrival, or a moment that the engine asked for."""
        while True:
            wake = self.engine.next_wake()
            if wake is not None and wake < self.due[0][0]:
                self.now = wake
                yield self.handle([])
            elif (end := heapq.heappop(self.due)) == self.ends[end[1]]:
                self.now, job_id, stops = end
                yield self.handle([RunEnded(job_id, interrupted=stops)])
                if not stops:
                    yield self.handle([self.arrival()])


def churn(max_overtake=6 * 3600, nodes=5000, teams=200, waiting=100_000, events=3000):
    """All jobs come at once. Then the first events are timed, and as many after ten minutes."""
    world = Churn(nodes, teams, Preemption(max_overtake=max_overtake))
    filling = world.handle([world.arrival() for _ in range(waiting + nodes * 8 // 3)])
    waiting = len(world.engine.queue_order())
    print(f"{nodes:,} nodes, {teams} teams, {waiting:,} waiting: {filling:.1f} s")
    times = world.times()
    for since in (0, 600):
        while world.now < since:
            next(times)
        taken = sorted(itertools.islice(times, events))
        median, p99, most = (1000 * taken[int(part * (events - 1))] for part in (0.5, 0.99, 1))
        print(f"  from {since} s: median {median:.1f} ms, p99 {p99:.1f} ms, longest {most:.0f} ms")
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def gang(nodes=1000, gpus=512):
    def job(name, tier, size, at):
        return Submitted(
            Job(id=name, team=tier, user="u", tier=tier, request=demand_of(size), submitted_at=at)
        )

    times = []
    for _ in range(3):
        engine = engine_with(nodes, Policy())
        engine.handle(0, [job(str(n), "standard", 1, 0) for n in range(nodes * 8)])
        began = time.perf_counter()
        decisions = engine.handle(3600, [job("gang", "critical", gpus, 3600)])
        times.append(time.perf_counter() - began)
        assert sum(isinstance(each, GiveNotice) for each in decisions) == gpus
    print(f"{gpus} GPUs on {nodes:,} full nodes: planned in {statistics.median(times):.3f} s")


if __name__ == "__main__":
    _set_up_process()  # As in a server.
    for name in sys.argv[1:] or ["gang", "churn"]:
        {"churn": churn, "gang": gang}[name]()
