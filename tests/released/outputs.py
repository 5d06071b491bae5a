"""What the commands print for programs, and what a job is given, as lines of the surface."""

import json
import re
import urllib.request

from tests.audit.dumps import Dump, wasteful
from tests.drivers.local.harness import QUICK
from tests.fuzz import readers, samples
from tests.released.surface import paths_in
from tests.support import eventually, free_port

_HISTORY = "job,team,submit,duration,gpus\n1,a,0,900,8\n2,b,1,900,8\n3,b,2,60,1\n4,a,3,9,0.5\n"
_POLICY = QUICK + "teams: {a: {guarantee: 1, budget: {gpu_hours: 9}}}"


def outputs(machine):
    address = f"127.0.0.1:{free_port()}"
    machine.serve(1, _POLICY, [f"--metrics={address}"])
    victim = machine.submit("env; exec sleep 1000", "--checkpoint on-notice").prints("GIVEWAY")
    machine.hold("--tier critical --team a --time-limit 1h").reaches("running")
    for name in re.findall(r"^(GIVEWAY_\w+|CUDA_VISIBLE_DEVICES)=", victim.output(), re.MULTILINE):
        yield f"job variable {name}"
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        for name, labels in re.findall(r"^(giveway_\w+)(\{.*\})?", page.read().decode(), re.M):
            yield f"metric {name}"
            yield from (f"metric {name} {label}" for label in re.findall(r'(\w+)="', labels))
    eventually(lambda: _printed(machine, "report --since=1h")["lines"])
    wasteful(dump := Dump(machine.work))
    (machine.work / "jobs.csv").write_text(_HISTORY)
    for words in (
        "status",
        f"why {victim.id}",
        "report --since=1h",
        f"check {machine.policy}",
        f"audit {dump.save()} {dump.scrape()}",
        "simulate jobs.csv --nodes 3x8",
        "mig-plan --model H200 --want 7g.141gb=2",
    ):
        command = words.split()[0]
        found = _printed(machine, words)
        if command == "mig-plan":
            found["config"] = {}  # It is in mig-manager's format.
        yield from (f"json {command} {path}" for path in paths_in(found))
    of_a_cluster, _ = readers.scheduled(samples.CLUSTERS[0]["items"])
    del of_a_cluster["mig"]
    yield from (f"json status --kubernetes {path}" for path in paths_in(of_a_cluster))


def _printed(machine, words):
    return json.loads(machine.giveway(*words.split(), "--json").stdout)
