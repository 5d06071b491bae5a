"""Giveway beside kube-scheduler, with its rate limit lifted, on real control planes.

Run from the repository's root, after `make kubernetes`: python -m benchmarks.kubernetes
"""

import asyncio
import contextlib
import re
import ssl
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Literal

import aiohttp
import msgspec
import psutil

from giveway._kube.objects.core import Pod
from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.cluster import Cluster
from tests.drivers.kubernetes.harness.control_plane import ControlPlane
from tests.prometheus import UTIL, Exporter, Prometheus, series
from tests.store.postgres import Postgres
from tests.support import free_port
from tests.webhook_sink import WebhookSink

NODES, GPUS_EACH, TO_BIND, SINGLE_CLAIMANTS, CLAIMANTS = 1000, 8, 5000, 15, 50
LONGEST_RUN = 600
# So that every feature has work to do. No budget runs out, and no pod is idle for long enough.
TEAMS = {"a": {"guarantee": 4000, "limit": 8000, "protected": 1000, "budget": {"money": 10**7}}}
TIERS = {
    "critical": {"priority_classes": ["high"]},
    "experiment": {"priority_classes": ["low"], "reclaim_idle": True},
}
NODES_IN_A_RACK, SCRAPE_INTERVAL = 20, "30s"


class Event(msgspec.Struct):
    type: Literal["ADDED", "MODIFIED", "DELETED"]
    object: Pod


class Bench:
    def __init__(self, cluster, session):
        self.cluster, self._session = cluster, session
        self._pods = path_of("pods", cluster.namespace())
        self.bound_at, self.deleted = {}, set()
        self.last_write_at = 0.0
        self._news = asyncio.Event()

    async def watch(self):
        """The server drops a watch that falls behind, so it is taken up again."""
        version = self.cluster.api.get(self._pods)["metadata"]["resourceVersion"]
        while True:
            query = {"watch": "1", "resourceVersion": version}
            async with self._session.get(self._pods, params=query) as response:
                async for line in response.content:
                    event = msgspec.json.decode(line, type=Event)
                    version = event.object.metadata.resource_version
                    self._note(event)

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

    async def create(self, prefix, count, gpus, tier, scheduler):
        names = [f"{prefix}-{number}" for number in range(count)]
        fields = {
            "schedulerName": scheduler,
            "priorityClassName": tier,
            "terminationGracePeriodSeconds": 0,
            "asks": {"cpu": "1", "memory": "1Gi"},
        }
        await self.send(
            "POST", [(self._pods, manifests.pod(name, gpus, **fields)) for name in names]
        )
        return names

    async def bound(self, names):
        """When each was bound, in order."""
        for name in names:
            while name not in self.bound_at:
                self._news.clear()
                await self._news.wait()
        return sorted(self.bound_at[name] for name in names)

    def writes(self):
        """The API server's own count of writes that a scheduler could have made."""
        counts = Counter()
        for line in self.cluster.api.get("/metrics").splitlines():
            if line.startswith("apiserver_request_total{"):
                label = dict(re.findall(r'(\w+)="(.*?)"', line))
                what = "/".join(filter(None, (label["resource"], label["subresource"])))
                if label["verb"] in ("POST", "PATCH", "DELETE") and what.startswith(
                    ("pods", "events")
                ):
                    counts[f"{label['verb']} {what}"] += int(line.split()[-1])
        del counts["POST pods"]
        return counts

    async def quiet(self):
        """Until the Events that a scheduler put off are written, and the controllers are idle."""
        counts, self.last_write_at = self.writes(), time.perf_counter()
        while True:
            psutil.cpu_percent()
            await asyncio.sleep(1)
            busy, before, counts = psutil.cpu_percent() > 25, counts, self.writes()
            if counts != before:
                self.last_write_at = time.perf_counter()
            elif not busy:
                return counts


def per(count, writes):
    return ", ".join(f"{n / count:.1f} {what}" for what, n in sorted(writes.items()))


async def measure(bench, scheduler, start):
    nodes = [
        manifests.node(f"n{n}", GPUS_EACH, {"giveway.dev/rack": f"r{n // NODES_IN_A_RACK}"})
        for n in range(NODES)
    ]
    await bench.send("POST", [(path_of("nodes"), node) for node in nodes])
    untainted = {"spec": {"taints": None}}
    await bench.send("PATCH", [(path_of("nodes", name=f"n{n}"), untainted) for n in range(NODES)])
    queued = await bench.create("low", TO_BIND, 1, "low", scheduler)
    before, began = await bench.quiet(), time.perf_counter()
    process = psutil.Process(start().pid)
    times = await bench.bound(queued)
    after = await bench.quiet()
    results = {
        "Binding, first to last (pods/s)": (TO_BIND - 1) / (times[-1] - times[0]),
        "Binding, from the process's start (pods/s)": TO_BIND / (times[-1] - began),
        "The same, until its last Event (pods/s)": TO_BIND / (bench.last_write_at - began),
        "Writes for a bound pod": per(TO_BIND, after - before),
    }
    await bench.bound(await bench.create("fill", NODES * GPUS_EACH - TO_BIND, 1, "low", scheduler))

    waits = []
    for number in range(SINGLE_CLAIMANTS):
        await bench.quiet()
        began = time.perf_counter()
        claimant = await bench.create(f"single{number}", 1, GPUS_EACH, "high", scheduler)
        waits.append((await bench.bound(claimant))[-1] - began)
    results["One 8-GPU claimant, median (ms)"] = 1000 * statistics.median(waits)

    before, began, evicted = await bench.quiet(), time.perf_counter(), len(bench.deleted)
    times = await bench.bound(await bench.create("many", CLAIMANTS, GPUS_EACH, "high", scheduler))
    after = await bench.quiet()
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return results | {
        f"{CLAIMANTS} claimants at once (ms)": 1000 * (times[-1] - began),
        "Pods evicted for them": len(bench.deleted) - evicted,
        "Writes for a claimant with its 8 victims": per(CLAIMANTS, after - before),
        "Peak memory (MB)": int(peak) * 1024 / 1e6,
    }


async def run(cluster, scheduler, flags):
    api, plane = cluster.api, cluster.plane
    for name, value in (("low", 1), ("high", 1000)):
        api.create("priorityclasses", {"metadata": {"name": name}, "value": value})
    cluster.set_policy(TEAMS, tiers=TIERS, prices={"default": 2})
    start = (
        (lambda: cluster.start(*flags).process)
        if scheduler == "giveway"
        else plane.start_kube_scheduler
    )
    async with aiohttp.ClientSession(
        f"https://127.0.0.1:{plane.port}",
        headers=api.headers,
        connector=aiohttp.TCPConnector(
            ssl=ssl.create_default_context(cafile=plane.folder / "ca.crt")
        ),
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        bench = Bench(cluster, session)
        async with asyncio.timeout(LONGEST_RUN), asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(bench.watch())
            results = await measure(bench, scheduler, start)
            watching.cancel()
        return results


@contextlib.contextmanager
def every_feature(cluster):
    """Giveway's flags. What they name runs beside kube-scheduler too, as it takes some CPU."""
    with Exporter() as exporter, WebhookSink() as slack, Postgres() as postgres:
        for number in range(NODES * GPUS_EACH):
            node, card = divmod(number, GPUS_EACH)
            pod = f"{cluster.namespace()}/low-{number}" if number < TO_BIND else None
            exporter.values[series(UTIL, f"n{node}", card, pod)] = 90 if pod else 0
        folder, scrapes = cluster.folder / "prometheus", [exporter.address]
        with Prometheus(folder, scrapes=scrapes, every=SCRAPE_INTERVAL) as prometheus:
            listeners = ("health", "reports", "dashboard", "metrics")
            yield [
                *prometheus.flags,
                *(f"--{name}=127.0.0.1:{free_port()}" for name in listeners),
                f"--webhook={slack.url}",
                f"--database={postgres.new_database()}",
            ]


def on_a_fresh_cluster(scheduler):
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        plane = cleanup.enter_context(ControlPlane(folder, frugal=False))
        cluster = Cluster(plane, folder, cold=True)
        cluster.kubelets.stop()  # With no grace, none is needed.
        cleanup.callback(lambda: [each.kill() for each in cluster.schedulers])
        flags = cleanup.enter_context(every_feature(cluster))
        return asyncio.run(run(cluster, scheduler, flags))


def main():
    theirs, ours = map(on_a_fresh_cluster, ("default-scheduler", "giveway"))
    print(f"{'':<44}{'Giveway':>10}{'kube-scheduler':>16}{'ratio':>8}")
    for what, figure in ours.items():
        if isinstance(figure, str):
            print(f"{what}\n    Giveway: {figure}\n    kube-scheduler: {theirs[what]}")
        else:
            print(f"{what:<44}{figure:>10,.0f}{theirs[what]:>16,.0f}{figure / theirs[what]:>8.2f}")


if __name__ == "__main__":
    main()
