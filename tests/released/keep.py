"""Keep what this version promises and stores: python -m tests.released.keep

First put a policy.yaml with every key in a folder here that is named after the version.
The folder of a version that has been released is never changed.
"""

import contextlib
import json
import shutil
import sqlite3
import tempfile
from pathlib import Path

import msgspec
import torch

import giveway
from giveway._kube.stored.binding_record import StoredBindingRecord
from giveway._policy.load import load_policy
from giveway._protocol.run_files import boot_id
from giveway.checkpoint import Checkpoints
from tests.drivers.local.harness import Machine
from tests.released import stored, surface
from tests.released.outputs import outputs
from tests.support import eventually

KEPT = Path(__file__).with_name(giveway.__version__)
_SAVES = """
    cd "$GIVEWAY_CHECKPOINT_DIR"; [ -e step ] && exec echo "resumed from $(cat step)"
    trap 'echo 41 > step; touch "$GIVEWAY_SAVED_FILE"; exit' TERM; echo training; sleep 1000 & wait
"""


@contextlib.contextmanager
def a_machine():
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        machine.environment = {"GIVEWAY_HOME": str(machine.home.path), "PATH": "/usr/bin:/bin"}
        try:
            yield machine
        finally:
            machine.clear_away()


def write(name, value):
    (KEPT / name).write_text(json.dumps(value, indent=1) + "\n")


def keep_the_surface():
    with a_machine() as machine:
        lines = {*surface.commands(), *surface.names(), *outputs(machine)}
    lines |= {line for name in surface.MODULES for line in surface.python(name)}
    (KEPT / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


def keep_records():
    records = {name: stored.filled(kind) for name, kind in stored.RECORDS.items()}
    record = msgspec.convert(records["pod"], StoredBindingRecord).to_record()
    sealed = stored.SEALER.sign(stored.POD, record)
    write("records.json", records | {"sealed": sealed})
    write("policy.json", stored.as_json(load_policy(KEPT / "policy.yaml")))


def keep_a_state_folder(machine):
    """Jobs 1 to 4 have ended, 5 waits with a checkpoint, and 6 was running at a power cut."""
    machine.serve(4, (KEPT / "policy.yaml").read_text())

    def submit(script, options):
        return machine.submit(script, options, cwd="/")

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
    jobs = stored.answers(machine, "1234")
    machine.giveway("stop")
    eventually(lambda: machine.server.poll() is not None)
    write("answers.json", {"jobs": jobs, "report": stored.statement(machine)})
    machine.clear_away()
    _copy_state(machine.home.path, KEPT / "state")


def _copy_state(source, target):
    """Only plain files, and with nothing that tells of the machine that made them."""
    for name in ("giveway.db", "ledger.db"):
        with contextlib.closing(sqlite3.connect(source / name)) as database:
            old = "\n".join(database.iterdump())
        (source / name).unlink()
        with contextlib.closing(sqlite3.connect(source / name)) as database:
            database.executescript(f"PRAGMA journal_mode=WAL;{_anonymous(old, source)}")
    shutil.rmtree(target, ignore_errors=True)
    for path in (path for path in source.rglob("*") if path.is_file() and path.stat().st_size):
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        is_text = path.suffix == ".json" or path.name in ("started", "ended")
        content = _anonymous(path.read_text(), source).encode() if is_text else path.read_bytes()
        copy.write_bytes(content)
    (target / "server.lock").unlink(missing_ok=True)


def _anonymous(text, home):
    return text.replace(str(home.parent), "/srv/giveway").replace(boot_id(), "an earlier boot")


def keep_checkpoints():
    shutil.rmtree(KEPT / "checkpoints", ignore_errors=True)
    with Checkpoints(KEPT / "checkpoints/loop").save(41) as folder:
        (folder / "state").write_text("weights")
    with tempfile.TemporaryDirectory() as folder:
        training, model, optimizer = stored.small_training(folder)
        for batch in training.batches([torch.ones(2)] * 5):
            model(batch).sum().backward()
            optimizer.step()
            training.end_step()
            if training.step == 3:
                training.save()
                write("weights.json", model.weight.tolist())
        shutil.copytree(folder, KEPT / "checkpoints/pytorch")


if __name__ == "__main__":
    keep_the_surface()
    keep_records()
    with a_machine() as machine:
        keep_a_state_folder(machine)
    keep_checkpoints()
