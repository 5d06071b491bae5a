"""This module makes a state folder with a real server, and asks what users can read of one."""

import json
import shutil

import msgspec
from msgspec.structs import replace

from giveway._model.use import Stretch
from giveway._store.ledger import rows, writing
from giveway._store.ledger.connection import Ledger
from tests.released import folders
from tests.released.stored import filled, lasting, without
from tests.service.shadow_ledgers import HOUR, NOON, a_day
from tests.support import eventually, free_port

TOKEN = "the-token-of-the-tests"
_SAVES = """
    cd "$GIVEWAY_CHECKPOINT_DIR"; [ -e step ] && exec echo "resumed from $(cat step)"
    trap 'echo 41 > step; touch "$GIVEWAY_SAVED_FILE"; exit' TERM; echo training; sleep 1000 & wait
"""
_CALL_NO_HOOK = "from giveway._drivers.local.runs import hooks; hooks.MAX_AT_ONCE = 0"
_FORECASTS = ("outlook", "verdict", "in_the_way")
"""A server works these out, so they may differ on another day or in a later version."""
_ALL_TIME = ("--since=2020-01", "--until=2100-01")
_ITS_DAY = ("--since=2025-06-16", "--until=2025-06-18")


def serve(machine, policy):
    return machine.serve(4, policy.read_text(), [f"--dashboard=127.0.0.1:{free_port()}"])


def stop(machine):
    machine.giveway("stop")
    eventually(lambda: machine.server.poll() is not None)


def run_jobs(machine, policy):
    """Start a server, and give it jobs of each kind."""
    machine.server_patch = folders.RENAME_THE_HOST + _CALL_NO_HOOK
    serve(machine, policy)

    def submit(script, options):
        return machine.submit(script, options, cwd="/", environment={"NOTE": "kept"})

    _plain_jobs(machine, submit)
    _pipeline(machine, submit)


def keep(machine, policy, target):
    """Write the state folder to `target`, and return what it answers."""
    run_jobs(machine, policy)
    token = machine.giveway("dashboard").stdout.partition("token=")[2].split()[0]
    jobs = answers(machine, ["1", "2", "3", "4", "7", "7.2", "8", "9", "10", "11"])
    drains = calendar(machine)
    stop(machine)
    write_as_a_cluster(machine.home.cluster_ledger)
    found = {"jobs": jobs, "next": "12", "calendar": drains, "report": statement(machine)}
    found["ledgers"] = ledgers(machine, machine.home.cluster_ledger)
    machine.clear_away()
    folders.copy_state(machine.home.path, target)
    shutil.copy(policy, target / "policy.yaml")
    token_file = target / machine.home.dashboard_token.name
    token_file.write_text(token_file.read_text().replace(token, TOKEN))
    return without(found, *_FORECASTS)


def _plain_jobs(machine, submit):
    """Jobs 1 to 4 have ended, 5 waits with a checkpoint, and 6 was running at a power cut."""
    submit("echo out; sleep 0.2; echo err >&2", "--team vision --name first").reaches("done")
    submit("exit 3", "--team research --gpus 0.5").reaches("failed")
    submit("sleep 1000", "--team vision --time-limit 1s --grace 0").reaches("timed-out")
    machine.giveway("drain", "3")
    urgent = submit("sleep 1000", "--team fraud --tier critical --gpus 4")
    machine.giveway("update", urgent.id, "--tier", "notebook")
    machine.giveway("drain", "--undo", "3")
    machine.giveway("cancel", urgent.reaches("running").id)
    saver = submit(_SAVES, "--team research --tier experiment --gpus 4 --checkpoint on-notice")
    saver.prints("training")
    script = '[ "$GIVEWAY_ATTEMPT" = 1 ] && sleep 1000; echo again'
    submit(script, "--team fraud --tier critical").reaches("running")
    machine.giveway("drain", "3")


def _pipeline(machine, submit):
    """Sweep 7 has a failed task, and 8 a hook that is due. 9 is held, and 10 and 11 wait."""
    script = 'echo "{lr} $NOTE $ADDED"; [ {lr}.$GIVEWAY_ATTEMPT != 2.1 ]'
    submit(script, "--gpus 0 --each lr=1,2 --at-once 1 --env ADDED=too").reaches("failed")
    urgent = "--team fraud --time-limit 10m --deadline +1d --escalate critical"
    files = f"--output {machine.work}/{{id}}.log --checkpoint-dir {machine.work}/saves"
    submit("echo in time", f"{urgent} {files} --on-exit 'echo hook called'").reaches("done")
    machine.giveway("hold", submit("true", "--gpus 0 --after 5").id)
    submit('echo "task $GIVEWAY_TASK"', "--gpus 0 --array 1-3%1 --after-any 9 --retries 1")
    machine.giveway("cancel", "10.2")
    submit("true", "--begin 2090-01-01T08:00Z --time-limit 1h --deadline 2090-01-02T08:00Z")
    when = ("--at=2089-01-01T08:00Z", "--for=4h", "--lead-time=1d")
    machine.giveway("drain", "0", "1", *when, "--reason=new fans")


def write_as_a_cluster(address):
    """Write, as a scheduler would, what one machine with virtual GPUs does not record."""
    a_day(address)
    whose = {"job": "lab/serve", "team": "lab", "user": "ann", "tier": "critical"}
    run = replace(
        msgspec.convert(filled(rows.Run), rows.Run),  # So a new column has a value too.
        **whose,
        key="a-pods-uid",
        kin="a-jobs-uid",
        gpus={"H100": 2000},
        node="n0",
        attempt=2,
        checkpoint="on-notice",
        submitted_at=NOON - HOUR,
        waited=HOUR - 60,
        started_at=NOON - 60,
        earlier_tier="standard",
        tier_changed_at=NOON + 60,
        serving=True,
        gpu_memory=20480,
        sweep_label="rates",
        sweep=None,
        name="serve",
        time_limit=2 * HOUR,
        deadline=NOON + 3 * HOUR,
        escalate_to="critical",
        cards=[0, 1],
    )
    end, half = NOON + HOUR, HOUR / 2
    stretches = (Stretch(NOON, NOON + half, 90), Stretch(NOON + half, end, 0))
    ending = rows.Ending("reclaimed", "it was idle", redone=60, idle=half)
    amounts = ({"H100": 4000}, {"H100": 2000}, {"H100": 1000})
    batch = rows.Batch(
        "a cluster",
        NOON,
        [rows.UsageInterval(run, NOON, end, half, HOUR, half / 2, ending, stretches)],
        deadlines=[
            rows.DeadlineRow(
                **whose, key="late", at=end, sweep="rates", name="n", submitted_at=NOON, missed=1
            )
        ],
        reserved=[rows.ReservedSpan("class", "lab", NOON, end, *amounts)],
        periods=[
            rows.PeriodRow(
                name="class",
                date=int(NOON),
                team="lab",
                reason="teaching",
                gpus={"H100": 4000},
                devices={"n0": (0, 1, 2, 3)},
                since=NOON,
                until=end,
            )
        ],
        fleet=rows.FleetSpan(NOON, end, 8000),
        guarantees=rows.Guarantees(NOON, {"lab": 4000}),
    )
    writing.write(ledger := Ledger(str(address)), batch)
    ledger.close()


def _printed(machine, *words):
    text = machine.giveway(*words, "--json").stdout
    return json.loads(folders.anonymous(text, machine.folder))


def answers(machine, jobs):
    def told(job):
        story = _printed(machine, "why", job)
        logs = "" if story.get("tasks") else machine.giveway("logs", job).stdout
        return {"why": lasting(story), "logs": logs}

    return {job: told(job) for job in jobs}


def calendar(machine):
    return _printed(machine, "status")["calendar"]


def statement(machine):
    return _printed(machine, "report", *_ALL_TIME, "--by=team,tier")["lines"]


def ledgers(machine, of_the_cluster):
    """Return what the reports that came after 0.1.0 say."""
    cluster = _printed(machine, "report", "--kubernetes", *_ITS_DAY, "--by=team,user")
    ledger = f"--database={of_the_cluster}"
    shadow = _printed(machine, "report", "--shadow", ledger, *_ITS_DAY)
    return {
        "by job": _printed(machine, "report", *_ALL_TIME, "--by=job")["lines"],
        "cluster": {key: cluster[key] for key in ("lines", "reservations")},
        "shadow": {key: shadow[key] for key in shadow.keys() - {"summary", "limits"}},
    }
