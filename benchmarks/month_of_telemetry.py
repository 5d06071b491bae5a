"""An audit of 30 days of 1,000 GPUs, sampled every 30 s, from a Prometheus with its default limits.

Beside it are the plain queries for the same samples, and a replay that reads them as jobs' use.
Run: python -m benchmarks.month_of_telemetry [NODES], where a node has 8 GPUs.
"""

import resource
import struct
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import psutil

from giveway import whatif
from tests.audit.dumps import Dump, found_in
from tests.prometheus import UTIL, Prometheus

NODES, DAYS, EVERY, SAMPLES_IN_A_WRITE = 125, 30, 30, 120


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def labels_of(node, card):
    own = {"Hostname": node, "UUID": f"GPU-{node}-{card}", "__name__": UTIL}
    pairs = (own | {"namespace": "a", "pod": f"on-{node}"}).items()
    return b"".join(field(1, field(1, k.encode()) + field(2, v.encode())) for k, v in pairs)


def samples_of(times, value):
    return b"".join(
        field(2, b"\x09" + struct.pack("<d", value) + b"\x10" + varint(at * 1000)) for at in times
    )


def fill(prometheus, nodes, now):
    """By remote write: protobuf, in one uncompressed block of Snappy's format."""
    labels = {node: [labels_of(node, card) for card in range(8)] for node in nodes}
    for since in range(now - DAYS * 86400, now + 3600, EVERY * SAMPLES_IN_A_WRITE):
        times = range(since, min(since + EVERY * SAMPLES_IN_A_WRITE, int(time.time())), EVERY)
        busy, idle = samples_of(times, 90), samples_of(times, 0)
        forgotten = nodes[0] if since >= now - 20 * 86400 else None
        body = b"".join(
            field(1, own + (idle if n == forgotten else busy)) for n in nodes for own in labels[n]
        )
        block = varint(len(body)) + b"\xfc" + struct.pack("<I", len(body) - 1) + body
        headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
        urllib.request.urlopen(
            urllib.request.Request(f"{prometheus.url}/api/v1/write", block, headers)
        ).close()


def replay(folder, prometheus, nodes, now):
    """Each node runs one job of Slurm's a day."""
    starts = range(now - DAYS * 86400, now, 86400)
    runs = [f"{at}|{at}|86400|gres/gpu=8,node=1|{node}" for at in starts for node in nodes]
    rows = [f"{number}|{run}" for number, run in enumerate(runs, 1)]
    header = "JobID|Submit|Start|ElapsedRaw|AllocTRES|NodeList"
    (folder / "jobs").write_text("\n".join([header, *rows]))
    (folder / "nodes").write_text("\n".join(["node,gpus", *(f"{node},8" for node in nodes)]))
    (folder / "policy").write_text("team_defaults: {reclaim_idle: true}")
    inputs = {"nodes": folder / "nodes", "policies": folder / "policy", "sizing": False}
    server = psutil.Process(prometheus.process.pid)
    began, cpu_began, servers_cpu = time.monotonic(), time.process_time(), server.cpu_times()
    report = whatif.simulate(folder / "jobs", prometheus=prometheus.url, **inputs)
    print(
        f"giveway simulate: {time.monotonic() - began:.0f} s, "
        f"{time.process_time() - cpu_began:.1f} s of its own CPU, "
        f"{sum(server.cpu_times()[:2]) - sum(servers_cpu[:2]):.1f} s of Prometheus', "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB at the process's peak, "
        f"{report['history']['use']['measured_pct']}% measured, "
        f"{report['results'][0]['idle']['reclaims']} reclaims"
    )


def main(folder, count):
    dump, nodes, now = Dump(folder), [f"n-{number}" for number in range(count)], int(time.time())
    for node in nodes:
        dump.node(node).pod(f"on-{node}", 8, node, age=800)
    with Prometheus(folder / "prometheus", "--web.enable-remote-write-receiver") as prometheus:
        fill(prometheus, nodes, now)
        began = time.monotonic()
        report = dump.audit(*prometheus.flags, f"--window={DAYS}d")
        print(f"giveway audit: {time.monotonic() - began:.0f} s, {found_in(report)}")
        print(report["findings"][0]["evidence"])
        replay(folder, prometheus, nodes, now)
        plain = {"query": UTIL, "start": now - DAYS * 86400, "end": now, "step": EVERY}
        for query in (plain, {"query": f"{UTIL}[{DAYS}d]"}):
            try:
                prometheus.get(f"/api/v1/query{'_range' * ('step' in query)}?{urlencode(query)}")
                print(f"{query['query']}: answered")
            except urllib.error.HTTPError as error:
                print(f"{query['query']}: {error.read().decode()}")


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else NODES)
