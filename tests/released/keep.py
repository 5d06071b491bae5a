"""Keep what this version promises and stores: python -m tests.released.keep

This makes the folder that is named after the version, from scratch, out of what is in `inputs`.
If it fails, the folder stays as it was. That of a version which has been released is never changed.
"""

import asyncio
import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
import pytest

import giveway
from giveway._kube.stored.binding_record import StoredBindingRecord
from giveway._policy.json_schema import policy_json_schema
from giveway._policy.load import load_policy
from giveway.checkpoint import Checkpoints, _discovery, _notice
from tests import processes
from tests.drivers.local.harness import Machine
from tests.released import (
    folders,
    frameworks,
    outputs,
    postgresql,
    slurm,
    state,
    stored,
    surface,
    texts,
)
from tests.released import users_files as users
from tests.released.texts import INPUTS
from tests.store.postgres import Postgres
from tests.support import ROOT

KEPT = Path(__file__).with_name(giveway.__version__)


@contextlib.contextmanager
def a_folder():
    with tempfile.TemporaryDirectory(prefix="giveway-keep-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def a_machine():
    with a_folder() as folder:
        machine = Machine(folder)
        machine.environment = {
            "GIVEWAY_HOME": str(machine.home.path),
            "GIVEWAY_BACKEND": "local",
            "GIVEWAY_HOOK": "",
            "PATH": "/usr/bin:/bin",
        }
        try:
            yield machine
        finally:
            machine.clear_away()


def write(path, value, made_in=None):
    text = json.dumps(value, indent=1, sort_keys=True) + "\n"
    path.write_text(folders.anonymous(text, made_in) if made_in else text)


def keep_the_surface(draft):
    lines = {*surface.commands(), *surface.names()}
    lines |= {line for name in surface.MODULES for line in surface.python(name)}
    for printed in (outputs.outputs, outputs.of_tuning):
        with a_machine() as machine:
            lines |= set(printed(machine))
    (draft / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


def keep_the_policy(draft):
    policy = Path(shutil.copy(INPUTS / "policy.yaml", draft))
    words = policy.read_text()
    keys = {key.rpartition(".")[2] for key in surface.policy_keys(policy_json_schema())}
    lacking = sorted(key for key in keys if f"{key}:" not in words)
    assert not lacking, f"add these keys to {INPUTS / 'policy.yaml'}: {lacking}"
    write(draft / "policy.json", stored.as_json(load_policy(policy)))


def keep_records(draft):
    records = {name: stored.filled(kind) for name, kind in stored.RECORDS.items()}
    record = msgspec.convert(records["pod"], StoredBindingRecord).to_record()
    write(draft / "records.json", records | {"sealed": stored.SEALER.sign(stored.POD, record)})
    kept = {}
    for name, (written, _) in texts.KINDS.items():
        text = written()
        kept[name] = {"text": text, "means": texts.meaning(name, text)}
    write(draft / "texts.json", kept)


def keep_a_state_folder(draft):
    with a_machine() as machine:
        write(draft / "answers.json", state.keep(machine, INPUTS / "served.yaml", draft / "state"))
    for pattern in ("giveway.db", "*ledger.db"):
        _check_columns(pattern, map(folders.rows_in, draft.glob(f"state/{pattern}")))


def keep_a_ledger_in_postgresql(draft):
    with a_machine() as machine, Postgres() as postgres:
        address, answers = postgresql.keep(machine, INPUTS / "served.yaml", postgres)
        _check_columns("PostgreSQL", [postgresql.rows_in(address)])
        (draft / "postgresql.sql").write_text(postgresql.dump(machine, postgres, address))
        write(draft / "postgresql.json", answers)


def _check_columns(where, databases):
    columns = [each for tables in databases for each in _columns_in(tables)]
    empty = {name for name, _ in columns} - {name for name, is_filled in columns if is_filled}
    assert not empty, f"have state.py put something in these, in {where}: {sorted(empty)}"


def _columns_in(tables):
    for table, rows in tables.items():
        yield table, bool(rows)
        for row in rows:
            yield from ((f"{table}.{column}", value is not None) for column, value in row.items())


def keep_slurms_files(draft):
    with a_folder() as folder, slurm.in_the_home(folder):
        slurm.submit_a_sweep(folder)
        found = {"files": folders.packed(folder), "first task": slurm.first_task()}
        write(draft / "slurm-job.json", found, folder)
    with a_folder() as folder:
        started_at = asyncio.run(slurm.reclaim_a_job(folder))
        found = {"files": folders.packed(folder), "started_at": started_at}
        found["shown"] = slurm.shown_to_users(folder, started_at)
        write(draft / "slurm-server.json", found, folder)


def keep_a_users_files(draft):
    with a_folder() as folder:
        found = {"calls": users.keep(folder), "python": sys.version_info[:2]}
        write(draft / "users-files.json", found | {"files": folders.packed(folder)}, folder)


def keep_checkpoints(draft):
    with contextlib.chdir(draft), Checkpoints("checkpoints/loop").save(41) as folder:
        (folder / "state").write_text("weights")
    with mock.patch.object(Path, "absolute", lambda path: path), contextlib.chdir(draft):
        weights = frameworks.keep_pytorch("checkpoints/pytorch")
    write(draft / "weights.json", weights)
    ends = {}
    for train in (frameworks.lightning, frameworks.transformers):
        with a_folder() as folder, _as_a_job_in(folder):
            ends[train.__name__] = train(lambda: None)
        (folder := draft / "checkpoints" / train.__name__).mkdir()
        with _as_a_job_in(folder) as give_notice, pytest.raises(SystemExit):
            train(give_notice)
    with a_folder() as folder:
        ends["deepspeed"] = frameworks.deepspeed(folder)
    frameworks.deepspeed(draft / "checkpoints/deepspeed", frameworks.SAVED_AT)
    write(draft / "trainings.json", ends)


@contextlib.contextmanager
def _as_a_job_in(folder):
    with a_folder() as run, contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIVEWAY_NOTICE_FILE", str(run / "notice"))
        patch.setenv("GIVEWAY_SAVED_FILE", "saved")  # This path goes into the checkpoint.
        patch.setenv("GIVEWAY_ATTEMPT", "1")
        patch.setattr(_notice, "_POLL_INTERVAL", 0)
        _discovery.find_client.cache_clear()
        _notice.watcher.__init__()
        yield lambda: (run / "notice").write_text("{}")
        Path("saved").unlink(missing_ok=True)


def check_that_it_is_anonymous(draft):
    telling = [str(ROOT), sys.prefix, f"{tempfile.gettempdir()}/", "giveway-keep-"]
    for path in (path for path in draft.rglob("*") if path.is_file()):
        found = [text for text in telling if text.encode() in path.read_bytes()]
        assert not found, f"{path.relative_to(draft)} tells of this machine: {found}"


def forget_this_machine():
    """A job's environment is stored, and a command is forked only if it has that of its parent."""
    exec(folders.RENAME_THE_HOST, {})
    for name in processes._read_at_start(processes._PARENT_ENVIRONMENT):
        del processes._PARENT_ENVIRONMENT[name]


def main():
    forget_this_machine()
    with a_folder() as folder:
        (draft := folder / KEPT.name).mkdir()
        keep_the_policy(draft)
        keep_records(draft)
        keep_a_state_folder(draft)
        keep_a_ledger_in_postgresql(draft)
        keep_slurms_files(draft)
        keep_a_users_files(draft)
        keep_the_surface(draft)
        keep_checkpoints(draft)
        check_that_it_is_anonymous(draft)
        shutil.rmtree(KEPT, ignore_errors=True)
        shutil.copytree(draft, KEPT)
    print(f"wrote {KEPT}")


if __name__ == "__main__":
    main()
