"""What `why` and `status` cost with a long queue, and how good a rough estimate of a start is.

python -m benchmarks.start_estimates [commands|fleet|error]
"""

import asyncio
import json
import math
import operator
import os
import random
import statistics
import sys
import time
import uuid

import psutil
from msgspec.structs import replace

from benchmarks.engine import Churn, demand_of, engine_with
from giveway._cli.main import _set_up_process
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


def commands(waiting=5000):
    """Run `why` and `status` against a real server with 8 GPUs and a long queue."""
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
        questions = [("why", job_id) for job_id in (*ids[10:60:5], *ids[-5:])]
        questions.append(("run", "--dry-run", "--gpus=4", "true"))
        print(f"{waiting:,} jobs. Each figure is the median, and then the most.")
        for said in timed("why", questions, server, process):
            assert "Estimated start" in said or "has been running" in said, said
        for said in timed("status", [("status",)] * 9, server, process):
            assert len(said.splitlines()) < 100, said
        for said in timed("status --json", [("status", "--json")] * 5, server, process):
            assert len(json.loads(said)["jobs"]) == waiting
        print(f"The server has {process.memory_info().rss >> 20} MiB.")


def timed(name, command_lines, server, process):
    """Run some commands, say what they cost, and return what they printed."""

    def clocks():
        return time.perf_counter(), sum(process.cpu_times()[:2]), sum(os.times()[2:4])

    printed, costs = [], []
    for words in command_lines:
        before = clocks()
        printed.append(server.giveway(*words))
        costs.append(map(operator.sub, clocks(), before))
    names = ("the whole command", "the server's CPU", "the client's CPU")
    figures = (
        f"{what} {statistics.median(taken):.2f}, {max(taken):.2f} s"
        for what, taken in zip(names, zip(*costs, strict=True), strict=True)
    )
    print(f"{name}: {'; '.join(figures)}")
    return printed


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
    _set_up_process()  # As in a server.
    for name in sys.argv[1:] or ["commands", "fleet", "error"]:
        {"commands": commands, "fleet": fleet, "error": error}[name]()
