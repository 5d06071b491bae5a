"""What the commands print for programs, and what a job is given, as lines of the surface."""

import csv
import json
import re
import shlex
import urllib.request

from tests.audit.dumps import Dump, wasteful
from tests.drivers.local.harness import QUICK
from tests.fuzz import readers, samples
from tests.released.surface import paths_in
from tests.service.shadow_ledgers import a_day
from tests.support import ROOT, eventually, free_port
from tests.whatif.tuning.histories import SLOW_TO_PREEMPT, csv_of, rounds

_HISTORY = "job,team,submit,duration,gpus\n1,a,0,900,8\n2,b,1,900,8\n3,b,2,60,1\n4,a,3,9,0.5\n"
_DATED_HISTORY = """job,team,submit,duration,gpus,time_limit,deadline,peak_use,gpu_memory
1,a,0,20000,8,30000,40000,0%,
2,b,1,900,8,600,,90%,
3,b,2,60,1,100,50,90%,20G
"""
_POLICY = f"""{QUICK}
teams: {{a: {{guarantee: 1, budget: {{gpu_hours: 9}}}}}}
reservations:
  class: {{team: a, gpus: 1, start: 2090-01-01T08:00Z, duration: 1h, lead_time: 1h}}
"""
_REPLAYED_POLICY = """
teams: {a: {guarantee: 8, reclaim_idle: true}}
reservations: {class: {team: a, gpus: 8, start: 5000, duration: 1h}}
"""
_EXPORTED_POLICY = _POLICY + "user_defaults: {limit: 4}"
_BY_NAME = {"versions", "prices", "slurm_conf", "settings", "limits"}
_BY_NAME |= {"default_user_limits", "user_limits", "by_size", "by_team", "by_tier"}
"""The keys of these are data, such as a model's name or a setting of Slurm's."""


def outputs(machine):
    address = f"127.0.0.1:{free_port()}"
    machine.serve(1, _POLICY, [f"--metrics={address}"])
    victim = machine.submit("env; exec sleep 1000", "--checkpoint on-notice").prints("GIVEWAY")
    machine.hold("--tier critical --team a --time-limit 1h --deadline +2h").reaches("running")
    hook = "sh -c 'env > part; mv part hook'"
    task = machine.submit("env", f"--gpus 0 --each name=1 --on-exit {shlex.quote(hook)}")
    eventually((machine.work / "hook").exists)
    for whose, text in (
        ("task", machine.giveway("logs", f"{task.id}.1").stdout),
        ("hook", (machine.work / "hook").read_text()),
    ):
        names = re.findall(r"^(GIVEWAY_\w+|(?:PET_)?MASTER_PORT)=", text, re.MULTILINE)
        yield from (f"{whose} variable {name}" for name in set(names) - set(machine.environment))
    for name in re.findall(r"^(GIVEWAY_\w+|CUDA_VISIBLE_DEVICES)=", victim.output(), re.MULTILINE):
        if name not in ("GIVEWAY_BACKEND", "GIVEWAY_HOOK"):  # It has those from its submitter.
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
    yield from _of_later_commands(machine)
    of_a_cluster, _ = readers.scheduled(samples.CLUSTERS[0]["items"])
    del of_a_cluster["mig"]
    yield from (f"json status --kubernetes {path}" for path in paths_in(of_a_cluster))


def _of_later_commands(machine):
    (machine.work / "dated.csv").write_text(_DATED_HISTORY)
    (machine.work / "replayed.yaml").write_text(_REPLAYED_POLICY)
    (machine.work / "exported.yaml").write_text(_EXPORTED_POLICY)
    ledger = a_day(machine.work / "shadow.db")
    sacct = " ".join(map(str, sorted((ROOT / "examples/audit-slurm").iterdir())))
    replay = "--nodes 2x8 --policy replayed.yaml --compare-slurm --no-sizing"
    for command, words in {
        "report --by job": "report --since=1h --by=job",
        "report --shadow": f"report --shadow --database={ledger}",
        "audit --slurm": f"audit {sacct}",
        "export": "export slurm exported.yaml",
        "doctor": "doctor",
        "simulate": f"simulate dated.csv {replay}",
    }.items():
        # The doctor may find fault with the machine, and then says so in the same form.
        done = machine.attempt(*words.split(), "--json")
        assert done.returncode == 0 or command == "doctor", done
        yield from (f"json {command} {path}" for path in _fields_in(json.loads(done.stdout)))
    heading = next(csv.reader(machine.giveway("report", "--since=1h", "--csv").stdout.splitlines()))
    yield from (f"csv report {name} at {at}" for at, name in enumerate(heading))


def of_tuning(machine):
    (machine.work / "jobs.csv").write_text(csv_of(*rounds(range(15))))
    (machine.work / "slow.yaml").write_text(SLOW_TO_PREEMPT)
    found = _printed(machine, "simulate jobs.csv --nodes=1x8 --policy=slow.yaml --tune=better.yaml")
    return {f"tuning {path}" for path in paths_in(found["tuning"])}


def _fields_in(tree):
    return (path for path in paths_in(tree) if not set(path.split(".")[:-1]) & _BY_NAME)


def _printed(machine, words):
    return json.loads(machine.giveway(*words.split(), "--json").stdout)
