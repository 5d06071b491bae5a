"""Giveway beside kube-scheduler, with its rate limit lifted, on real control planes.

Run from the repository's root, after `make kubernetes`: python -m benchmarks.kubernetes
"""

import argparse
import asyncio
import contextlib
import re
import ssl
import tempfile
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from typing import Generic, Literal, NamedTuple, TypeVar

import aiohttp
import msgspec
import psutil

from giveway._kube.objects.core import Pod
from giveway._kube.objects.teams import API_VERSION, TeamQueue
from tests.drivers.kubernetes.harness import devices, manifests
from tests.drivers.kubernetes.harness.allocations import id_of, results_of
from tests.drivers.kubernetes.harness.client import Refused, path_of
from tests.drivers.kubernetes.harness.cluster import Cluster
from tests.drivers.kubernetes.harness.control_plane import ControlPlane
from tests.prometheus import UTIL, Exporter, Prometheus, series
from tests.store.postgres import Postgres
from tests.support import eventually, free_port
from tests.webhook_sink import WebhookSink

GPUS_EACH, QUEUED_PER_NODE, SINGLE_CLAIMANTS, CLAIMANTS = 8, 5, 15, 50
CLAIMS_PER_NODE = 4
SCHEDULERS = {"kube-scheduler": "default-scheduler", "Giveway": "giveway"}
LONGEST_RUN = 600
TIERS = {
    "critical": {"priority_classes": ["high"]},
    "experiment": {"priority_classes": ["low"], "reclaim_idle": True},
}
NODES_IN_A_RACK, SCRAPE_INTERVAL = 20, "30s"
WRITING_VERBS = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
BUSIEST_SECONDS = 10
ASKS = {"cpu": "1", "memory": "1Gi"}
Watched = TypeVar("Watched")


def declare_the_policy(cluster, gpus):
    """So that every feature has work to do. No budget runs out, and no pod idles long enough.

    The team that has the pods is an object. Another, in the file, has none.
    """
    cluster.set_policy({"idle": {}}, tiers=TIERS, prices={"default": 2})
    quotas = {"guarantee": gpus // 2, "limit": gpus, "protected": gpus // 8}
    others = {"cpu_limit": 2 * gpus, "memory_limit": f"{2 * gpus}G", "budget": {"money": 10**7}}
    team = quotas | others | {"namespaces": [cluster.namespace()]}
    next_month = datetime.now(UTC) + timedelta(days=30)
    window = {
        "nodes": ["n0"],
        "start": f"{next_month:%Y-%m-%d %H:%M} UTC",
        "duration": "4h",
        "lead_time": "1d",
    }
    for kind, name, spec in (("Team", "a", team), ("Reservation", "upgrade", window)):
        body = {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}}
        cluster.api.create(ours(f"{kind.lower()}s"), body | {"spec": spec})

    # The server refuses a watch, or a list at version 0, until it has cached the new kind.
    def is_cached():
        with contextlib.suppress(Refused):
            return cluster.api.get(path_of(ours("teamqueues")) + "?resourceVersion=0")

    eventually(is_cached, "the cache of TeamQueues")


def ours(plural):
    return f"{API_VERSION}/{plural}"


def check_the_policy(cluster):
    """A run in which an object was refused would measure less than it claims."""
    for each in (*cluster.api.items(ours("teams")), *cluster.api.items(ours("reservations"))):
        assert each["status"]["conditions"][0]["status"] == "True", each["status"]


def cpu_seconds():
    """Of this process and its children: the scheduler, the control plane and Prometheus."""
    ours = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (ours, *ours.children()))


class Event(msgspec.Struct, Generic[Watched]):
    type: Literal["ADDED", "MODIFIED", "DELETED"]
    object: Watched


class Bench:
    def __init__(self, cluster, session, scheduler):
        self.cluster, self._session, self._scheduler = cluster, session, scheduler
        self._pods = path_of("pods", cluster.namespace())
        self.bound_at, self.deleted = {}, set()
        self.last_write_at = 0.0
        self.queue_written_at = defaultdict(list)
        self._news = asyncio.Event()

    def watches(self):
        return [
            self._watch(self._pods, Pod, self._note),
            self._watch(path_of(ours("teamqueues")), TeamQueue, self._note_queue),
        ]

    async def _watch(self, path, kind, note):
        """The server drops a watch that falls behind, so it is taken up again."""
        version = self.cluster.api.get(path)["metadata"]["resourceVersion"]
        decode = msgspec.json.Decoder(Event[kind]).decode
        while True:
            query = {"watch": "1", "resourceVersion": version}
            async with self._session.get(path, params=query, raise_for_status=True) as response:
                async for line in response.content:
                    event = decode(line)
                    version = event.object.metadata.resource_version
                    note(event)

    def _note_queue(self, event):
        self.queue_written_at[event.object.metadata.name].append(time.perf_counter())

    def _note(self, event):
        name = event.object.metadata.name
        if event.type == "DELETED":
            self.deleted.add(name)
        elif event.object.spec.node_name:
            self.bound_at.setdefault(name, time.perf_counter())
        self._news.set()

    async def send(self, method, requests):
        lane = asyncio.Semaphore(16)
        kind = "merge-patch+json" if method == "PATCH" else "json"

        async def one(path, body):
            headers = {"Content-Type": f"application/{kind}"}
            async with (
                lane,
                self._session.request(method, path, json=body, headers=headers) as reply,
            ):
                assert reply.status < 300, await reply.text()

        await asyncio.gather(*(one(*request) for request in requests))

    async def create(self, prefix, count, gpus, tier, **fields):
        names = [f"{prefix}-{number}" for number in range(count)]
        fields |= {
            "schedulerName": self._scheduler,
            "priorityClassName": tier,
            "terminationGracePeriodSeconds": 0,
            "asks": ASKS,
        }
        await self.send(
            "POST", [(self._pods, manifests.pod(name, gpus, **fields)) for name in names]
        )
        return names

    async def any_bound(self):
        while not self.bound_at:
            self._news.clear()
            await self._news.wait()

    async def bound(self, names):
        """When each was bound, in order."""
        for name in names:
            while name not in self.bound_at:
                self._news.clear()
                await self._news.wait()
        return sorted(self.bound_at[name] for name in names)

    def writes(self, to=("pods", "events", "resourceclaims")):
        """The API server's own count of writes that a scheduler could have made."""
        counts = Counter()
        for line in self.cluster.api.get("/metrics").splitlines():
            if line.startswith("apiserver_request_total{"):
                label = dict(re.findall(r'(\w+)="(.*?)"', line))
                what = "/".join(filter(None, (label["resource"], label["subresource"])))
                if label["verb"] in WRITING_VERBS and what.startswith(to):
                    counts[f"{label['verb']} {what}"] += int(line.split()[-1])
        del counts["POST pods"]
        return counts

    async def quiet(self):
        """Until the Events that a scheduler put off are written, and the controllers are idle."""
        counts, self.last_write_at = self.writes(), time.perf_counter()
        while True:
            cpu = cpu_seconds()
            await asyncio.sleep(1)
            busy, before, counts = cpu_seconds() - cpu > 0.5, counts, self.writes()
            if counts != before:
                self.last_write_at = time.perf_counter()
            elif not busy:
                return counts


def per(count, writes):
    return ", ".join(f"{n / count:.1f} {what}" for what, n in sorted(writes.items()))


async def add_nodes(bench, count, gpus=GPUS_EACH):
    nodes = [
        manifests.node(f"n{n}", gpus, {"giveway.dev/rack": f"r{n // NODES_IN_A_RACK}"})
        for n in range(count)
    ]
    await bench.send("POST", [(path_of("nodes"), node) for node in nodes])
    untainted = {"spec": {"taints": None}}
    await bench.send("PATCH", [(path_of("nodes", name=f"n{n}"), untainted) for n in range(count)])


async def measure_binding(bench, queued, start):
    count = len(queued)
    before, began = await bench.quiet(), time.perf_counter()
    scheduler = psutil.Process(start().pid)
    await bench.any_bound()
    cpu, own_cpu = cpu_seconds(), sum(scheduler.cpu_times()[:2])
    times = await bench.bound(queued)
    cpu, own_cpu = cpu_seconds() - cpu, sum(scheduler.cpu_times()[:2]) - own_cpu
    after = await bench.quiet()
    return {
        "Binding, first to last (pods/s)": (count - 1) / (times[-1] - times[0]),
        "  CPU with the control plane's, a pod (us)": 1e6 * cpu / count,
        "  The scheduler's own CPU, a pod (us)": 1e6 * own_cpu / count,
        "Binding, from the process's start (pods/s)": count / (times[-1] - began),
        "The same, until its last Event (pods/s)": count / (bench.last_write_at - began),
        "Writes for a bound pod": per(count, after - before),
    }


async def measure_claims(bench, nodes, start):
    """Each node lists its GPUs as NVIDIA's DRA driver does, and each pod claims one."""
    cluster = bench.cluster
    await add_nodes(bench, nodes, gpus=0)
    slices = []
    for name in (f"n{n}" for n in range(nodes)):
        cards = [devices.gpu(name, index) for index in range(GPUS_EACH)]
        body = devices.resource_slice(name, devices.GPU_DRIVER, name, nodeName=name, devices=cards)
        slices.append((path_of("resourceslices"), body))
    await bench.send("POST", slices)
    cluster.api.create("deviceclasses", devices.nvidia_classes()[0])
    template = {"metadata": {"name": "one"}, "spec": {"spec": devices.claim_spec(1)}}
    cluster.api.create("resourceclaimtemplates", template, cluster.namespace())
    claiming = devices.claiming("one", asks=ASKS)
    queued = await bench.create("low", nodes * CLAIMS_PER_NODE, 0, "low", **claiming)

    results = await measure_binding(bench, queued, start)

    given = [id_of(each) for c in cluster.api.items("resourceclaims") for each in results_of(c)]
    assert len(set(given)) == len(given) == len(queued), "a device was given twice, or not at all"
    return results


class Round(NamedTuple):
    """This is what it took to bind some claimants that came together."""

    seconds: float
    cpu_seconds: float
    evicted: int
    writes: Counter


async def preempt(bench, name, count):
    before, deleted = await bench.quiet(), len(bench.deleted)
    cpu, began = cpu_seconds(), time.perf_counter()
    times = await bench.bound(await bench.create(name, count, GPUS_EACH, "high"))
    cpu = cpu_seconds() - cpu
    writes = await bench.quiet() - before
    evicted = len(bench.deleted) - deleted
    # A scheduler that has evicted too many would leave the next claimant a free node.
    await bench.bound(await bench.create(f"after-{name}", evicted - count * GPUS_EACH, 1, "low"))
    return Round(times[-1] - began, cpu, evicted, writes)


async def measure_preemption(bench):
    singles = [await preempt(bench, f"single{n}", 1) for n in range(SINGLE_CLAIMANTS)]
    many = await preempt(bench, "many", CLAIMANTS)
    return {
        "One 8-GPU claimant, median (ms)": 1000 * median(each.seconds for each in singles),
        f"  Pods evicted for {SINGLE_CLAIMANTS} in turn": sum(each.evicted for each in singles),
        f"{CLAIMANTS} claimants at once (ms)": 1000 * many.seconds,
        "  CPU with the control plane's (ms)": 1000 * many.cpu_seconds,
        "  Pods evicted for them": many.evicted,
        "Writes for a claimant with its 8 victims": per(CLAIMANTS, many.writes),
    }


def count_status_writes(bench, seconds):
    """The server's count also has the writes that changed nothing, which a watch does not show."""
    writes = bench.writes(to=("teamqueues", "teams/status", "reservations/status"))
    counted = ", ".join(f"{n} {what}" for what, n in sorted(writes.items()))

    def of_team(name):
        times = bench.queue_written_at[name]
        most = max((sum(0 <= t - at < BUSIEST_SECONDS for t in times) for at in times), default=0)
        return f"{len(times)}, and at most {most} in {BUSIEST_SECONDS} s"

    return {
        "Writes to status objects": f"{counted or 'none'} in {seconds:.0f} s",
        "Changes to the TeamQueue of the team that has the pods": of_team("a"),
        "Changes to the TeamQueue of the team that has none": of_team("idle"),
    }


async def measure(bench, start, options):
    if options.only == "claims":
        return await measure_claims(bench, options.nodes, start)
    await add_nodes(bench, options.nodes)
    results = {}
    if options.only == "preemption":
        start()
    else:
        queued = await bench.create("low", options.nodes * QUEUED_PER_NODE, 1, "low")
        results |= await measure_binding(bench, queued, start)
    if options.only != "binding":
        free = options.nodes * GPUS_EACH - len(bench.bound_at)
        await bench.bound(await bench.create("fill", free, 1, "low"))
        results |= await measure_preemption(bench)
    return results


async def run(cluster, scheduler, flags, options):
    api, plane = cluster.api, cluster.plane
    for name, value in (("low", 1), ("high", 1000)):
        api.create("priorityclasses", {"metadata": {"name": name}, "value": value})
    declare_the_policy(cluster, options.nodes * GPUS_EACH)
    is_ours = scheduler == "giveway"
    process = began = None

    def start():
        nonlocal process, began
        began = time.perf_counter()
        process = cluster.start(*flags).process if is_ours else plane.start_kube_scheduler()
        return process

    async with aiohttp.ClientSession(
        f"https://127.0.0.1:{plane.port}",
        headers=api.headers,
        connector=aiohttp.TCPConnector(
            ssl=ssl.create_default_context(cafile=plane.folder / "ca.crt")
        ),
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        bench = Bench(cluster, session, scheduler)
        async with asyncio.timeout(LONGEST_RUN), asyncio.TaskGroup() as tasks:
            watches = [tasks.create_task(watch) for watch in bench.watches()]
            results = await measure(bench, start, options)
            results |= count_status_writes(bench, time.perf_counter() - began)
            for watch in watches:
                watch.cancel()
    if is_ours:
        check_the_policy(cluster)
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return results | {"Peak memory (MB)": int(peak) * 1024 / 1e6}


@contextlib.contextmanager
def every_feature(cluster, nodes):
    """Giveway's flags. What they name runs beside kube-scheduler too, as it takes some CPU."""
    with Exporter() as exporter, WebhookSink() as slack, Postgres() as postgres:
        for number in range(nodes * GPUS_EACH):
            node, card = divmod(number, GPUS_EACH)
            is_named = number < nodes * QUEUED_PER_NODE
            pod = f"{cluster.namespace()}/low-{number}" if is_named else None
            exporter.values[series(UTIL, f"n{node}", card, pod)] = 90 if pod else 0
        folder, scrapes = cluster.folder / "prometheus", [exporter.address]
        with Prometheus(folder, scrapes=scrapes, every=SCRAPE_INTERVAL) as prometheus:
            listeners = ("health", "reports", "dashboard", "metrics")
            yield [
                *prometheus.flags,
                *(f"--{name}=127.0.0.1:{free_port()}" for name in listeners),
                "--status-taint",
                f"--webhook={slack.url}",
                f"--database={postgres.new_database()}",
            ]


def on_a_fresh_cluster(scheduler, options):
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        plane = cleanup.enter_context(ControlPlane(folder, frugal=False))
        cluster = Cluster(plane, folder, cold=True)
        cluster.kubelets.stop()  # With no grace, none is needed.
        cleanup.callback(lambda: [each.kill() for each in cluster.schedulers])
        flags = cleanup.enter_context(every_feature(cluster, options.nodes))
        return asyncio.run(run(cluster, scheduler, flags, options))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=1000, help="of 8 GPUs each (default: 1000)")
    parser.add_argument(
        "--only",
        choices=["binding", "preemption", "claims"],
        help="measure one part, or else the binding of pods with DRA claims",
    )
    parser.add_argument("--scheduler", choices=SCHEDULERS, help="measure one scheduler")
    options = parser.parse_args()
    # The claimants are protected, and the team may protect an eighth of the GPUs.
    fewest = 1 if options.only in ("binding", "claims") else 8 * (SINGLE_CLAIMANTS + CLAIMANTS)
    if options.nodes < fewest:
        parser.error(f"--nodes must be at least {fewest}")
    return options


def main():
    options = parse_options()
    names = [options.scheduler] if options.scheduler else SCHEDULERS
    results = {name: on_a_fresh_cluster(SCHEDULERS[name], options) for name in names}
    names = sorted(results)
    print(" " * 44 + "".join(f"{name:>16}" for name in names) + f"{'ratio':>8}" * (len(names) - 1))
    for what in results[names[0]]:
        figures = [results[name][what] for name in names]
        if isinstance(figures[0], str):
            print(what, *(f"    {name}: {results[name][what]}" for name in names), sep="\n")
        else:
            ratio = "".join(f"{figures[0] / theirs:>8.2f}" for theirs in figures[1:])
            print(f"{what:<44}" + "".join(f"{figure:>16,.0f}" for figure in figures) + ratio)


if __name__ == "__main__":
    main()
