"""What an estimate of a start costs, and how good a rough one is. Run from the repository's root:

python -m benchmarks.start_estimates [why|fleet|error]
"""

import asyncio
import math
import random
import statistics
import sys
import time
import uuid

import psutil
from msgspec.structs import replace

from benchmarks.engine import Churn, demand_of, engine_with
from giveway._demo.server import temporary_server
from giveway._model.events import Submitted
from giveway._model.job import Checkpointing, Job
from giveway._model.resources import ALL_MODELS, WHOLE
from giveway._policy.schema import Policy, Preemption, Team
from giveway._protocol.client import ask
from giveway._service.start_estimates import estimate_starts
from giveway._service.start_estimates.forecast import make_forecast
from giveway._service.start_estimates.rough import rough_waits

SIZES = [1, 1, 2, 4, 8]
TIERS = ["standard", "experiment"]


def why(waiting=5000):
    """Ask a real server with 8 GPUs about jobs at several places in its queue."""
    draw = random.Random(1)
    with temporary_server(virtual_gpus=8, policy="") as server:
        ids = [
            ask(
                server.home,
                "submit",
                token=uuid.uuid4().hex,
                command=["sleep", "1h"],
                folder="/",
                environment={"PATH": "/usr/bin:/bin"},
                gpus=draw.choice(SIZES),
                tier=draw.choice(TIERS),
                team=f"t{draw.randrange(10)}",
                time_limit=3600 * draw.randint(1, 10),
            )["job"]["id"]
            for _ in range(waiting)
        ]
        process = psutil.Process(ask(server.home, "hello")["pid"])
        commands = [("why", job_id) for job_id in (*ids[10:60:5], *ids[-5:])]
        commands.append(("run", "--dry-run", "--gpus=4", "true"))
        times, cpu_times = [], []
        for words in commands:
            began, cpu_before = time.perf_counter(), sum(process.cpu_times()[:2])
            said = server.giveway(*words)
            times.append(time.perf_counter() - began)
            cpu_times.append(sum(process.cpu_times()[:2]) - cpu_before)
            assert "Estimated start" in said or "has been running" in said, said
        for what, taken in (("the whole command", times), ("the server's CPU", cpu_times)):
            median, most = statistics.median(taken), max(taken)
            print(f"why with {waiting:,} jobs, {what}: median {median:.2f} s, longest {most:.2f} s")


def fleet(nodes=5000, teams=200, waiting=100_000):
    """Estimate one start and then all, while a task stands in for the scheduler's loop."""
    world = Churn(nodes, teams, Preemption())
    jobs = (world.arrival().job for _ in range(waiting + nodes * 8 // 3))
    world.handle([Submitted(replace(job, time_limit=4 * 3600)) for job in jobs])
    queue = world.engine.queue_order()

    async def measure(job_ids):
        work = asyncio.create_task(estimate_starts(world.engine, world.now, job_ids))
        longest = 0.0
        while not work.done():
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - began)
        work.result()
        return longest

    for what, job_ids in (("the last job", queue[-1:]), ("every job", set(queue))):
        began = time.process_time()
        longest = asyncio.run(measure(job_ids))
        print(
            f"{nodes:,} nodes, {len(queue):,} waiting, {what}: {time.process_time() - began:.1f} s "
            f"of CPU, and the loop waits {1000 * longest:.0f} ms at most"
        )


def random_queue(draw, nodes, jobs):
    """Teams differ in weight, guarantee and demand. Their jobs come over an hour."""
    names = [f"t{number}" for number in range(draw.randint(2, 8))]
    share = nodes * 8 // len(names)
    teams = {
        name: Team(
            guarantee={ALL_MODELS: draw.choice([0, share // 2, share]) * WHOLE},
            weight={ALL_MODELS: draw.choice([1, 1, 2])},
        )
        for name in names
    }
    engine = engine_with(nodes, Policy(teams=teams))
    demand = [draw.randint(1, 4) for _ in names]
    arrivals = []
    for number in range(jobs):
        [team] = draw.choices(names, demand)
        job = Job(
            id=str(number),
            team=team,
            user=f"{team}-{draw.randrange(2)}",
            tier=draw.choice(TIERS),
            request=demand_of(draw.choice(SIZES)),
            submitted_at=number - jobs,
            checkpointing=Checkpointing(on_notice=draw.random() < 0.5),
            time_limit=3600 * draw.randint(1, 10),
        )
        arrivals.append(Submitted(job))
    engine.handle(0, arrivals)
    return engine


def error(queues=8, jobs=400):
    """Compare rough waits with those of a forecast that is not bounded."""
    for nodes in (1, 8):
        factors = []
        for seed in range(queues):
            engine = random_queue(random.Random(seed), nodes, jobs)
            outlines = list(engine.outlines(0))
            models = frozenset(engine.capacity) - {ALL_MODELS}
            capacity = {model: engine.capacity[model] for model in models}
            rough = rough_waits(outlines, engine.policy, capacity, models)
            snapshot = engine.snapshot(0, [each.spec.id for each in outlines])
            exact = make_forecast(snapshot, rough, most_effort=math.inf).estimates
            factors += [max(wait, 1) / max(exact[each].start_at, 1) for each, wait in rough.items()]
        errors = sorted(max(factor, 1 / factor) for factor in factors)
        within_2 = sum(each <= 2 for each in errors) / len(errors)
        print(
            f"{nodes * 8} GPUs, {queues} queues of {jobs} jobs: rough over exact wait, median "
            f"{statistics.median(factors):.2f}; off by a factor of {statistics.median(errors):.2f} "
            f"at the median and {errors[len(errors) * 9 // 10]:.1f} at p90; {within_2:.0%} within 2"
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["why", "fleet", "error"]:
        {"why": why, "fleet": fleet, "error": error}[name]()
