"""Each release's names are still there, and what it stored still opens."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import sys
from pathlib import Path

import jsonschema
import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from ruamel.yaml import YAML

from giveway._backends.choice import saved_default
from giveway._cli.main import COMMANDS
from giveway._drivers.slurm.state import StateFile
from giveway._kube.stored.restart_record import decode_records, encode_records
from giveway._policy.load import load_policy
from giveway._store.job_store import JobStore
from giveway._store.ledger import tables
from giveway._store.ledger.connection import Ledger
from giveway.checkpoint import Checkpoints
from giveway.jobs._call_files import read_outcome
from tests.checkpoint.conftest import give_notice  # noqa: F401
from tests.checkpoint.runs import need
from tests.drivers.local.harness import Job
from tests.drivers.slurm.site import FakeSlurm, in_a_loop, serving
from tests.released import folders, outputs, postgresql, slurm, state, stored, surface, texts
from tests.released import users_files as users
from tests.support import ROOT, eventually

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
REFERENCE = (ROOT / "docs/reference.md").read_text()


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def having(name):
    """Run a test for each release that stored such a thing."""
    found = [path for path in RELEASES if (path / name).exists()]
    assert found
    return pytest.mark.parametrize("release", found, ids=lambda path: path.name)


def promised(*starts):
    lines = {line for path in RELEASES for line in (path / "surface.txt").read_text().splitlines()}
    found = {line for line in lines if line.startswith(starts)}
    assert found
    return found


def kept(release, name):
    return json.loads((release / name).read_text())


def test_commands_keys_and_outputs_are_still_there(machine):
    today = {*surface.commands(), *surface.names(), *outputs.outputs(machine)}

    assert promised("") - promised("giveway.", "tuning ") - today == set()
    fields = (line for line in today if re.match("json (?!simulate)[^=]*[^*]$", line))
    unlisted = {name for line in fields if not _is_listed(name := line.rpartition(".")[2])}
    assert unlisted == set()


def _is_listed(name):
    return re.search(rf"`{name}(\[\])?`", REFERENCE)


def test_tunings_figures_are_still_there(machine):
    assert promised("tuning ") - outputs.of_tuning(machine) == set()


@pytest.mark.frameworks
def test_python_names_are_still_there():
    today = {line for name in surface.MODULES for line in surface.python(name)}

    assert promised("giveway.") - today == set()


def test_the_reference_lists_every_option_and_reason_and_no_other():
    groups = dict(re.findall(r"^\| \*(\w+)\* \| (.*) \|$", REFERENCE, re.MULTILINE))
    table = REFERENCE.partition("| Command | Options | Page |")[2].partition("\n\n")[0]
    listed = {}
    for command, cell in re.findall(r"^\| `([\w-]+).*?` \|(.*?)\|", table, re.MULTILINE):
        in_full = re.sub(r"\*(\w+)\*", lambda group: groups[group[1]], cell)
        listed[command] = set(re.findall("`(.*?)`", in_full))

    assert listed == {
        command: {name for each in surface.arguments_of(command) for name in each.option_strings}
        for command in COMMANDS
    }
    assert all(map(_is_listed, stored.REASONS))


def test_a_policy_means_what_it_did(release):
    meant = kept(release, "policy.json")

    assert stored.cut_to(meant, stored.as_json(load_policy(release / "policy.yaml"))) == meant


def test_stored_records_keep_every_field(release):
    records = kept(release, "records.json")

    assert stored.SEALER.verify(stored.POD, records.pop("sealed")).saved_on_notice
    for name, old in records.items():
        kind = stored.RECORDS[name]
        fields = msgspec.structs.fields(kind)
        assert set(old) - {"kind"} <= {field.encode_name for field in fields}, name
        assert _in_full(old, msgspec.convert(old, kind)) == old, name


def test_kubernetes_records_are_written_back_as_they_were_read(release):
    records = kept(release, "records.json")
    signed = records["sealed"]

    assert stored.SEALER.sign(stored.POD, stored.SEALER.verify(stored.POD, signed)) == signed
    restarts = decode_records(json.dumps({"a key": records["past"]}))
    assert json.loads(encode_records(restarts)) == {"a key": records["past"]}


def _in_full(old, record):
    """A field that is at its default is not written, so each is asked for by its stored name."""
    if isinstance(record, msgspec.Struct) and isinstance(old, dict):
        names = {field.encode_name: field.name for field in msgspec.structs.fields(record)}
        if (config := record.__struct_config__).tag_field:
            assert old[config.tag_field] == config.tag
        return old | {
            key: _in_full(old[key], getattr(record, names[key]))
            for key in old.keys() - {config.tag_field}
        }
    if isinstance(record, dict) and isinstance(old, dict):
        return {key: _in_full(old[key], record[key]) for key in old}
    if isinstance(record, tuple | list) and isinstance(old, list):
        return [_in_full(*pair) for pair in zip(old, record, strict=True)]
    return stored.cut_to(old, stored.as_json(record))


@having("texts.json")
def test_annotations_comments_and_objects_mean_what_they_did(release):
    for name, old in kept(release, "texts.json").items():
        assert stored.cut_to(old["means"], texts.meaning(name, old["text"])) == old["means"], name


@having("texts.json")
def test_teams_and_reservations_fit_their_definitions(release):
    definitions = map(YAML(typ="safe").load, (ROOT / "deploy/helm/giveway/definitions").iterdir())
    versions = {
        (f"{spec['group']}/{version['name']}", spec["names"]["kind"]): version
        for spec in (each["spec"] for each in definitions)
        for version in spec["versions"]
    }

    for each in kept(release, "texts.json")["Teams and Reservations"]["text"]:
        version = versions[each["apiVersion"], each["kind"]]
        assert version["served"]
        jsonschema.Draft4Validator(version["schema"]["openAPIV3Schema"]).validate(each)


def test_migrations_lose_no_row_and_no_value(release, tmp_path):
    """A migration that moves a value has to be followed here."""
    for path in release.glob("state/*.db"):
        old = folders.rows_in(copy := Path(shutil.copy(path, tmp_path)))

        (JobStore(copy) if path.name == "giveway.db" else Ledger(str(copy))).close()

        _assert_rows_kept(old, folders.rows_in(copy))


def _assert_rows_kept(old, new):
    for table, rows in old.items():
        for row in rows:
            assert any(row.items() <= each.items() for each in new[table]), (table, row)


@having("postgresql.sql")
def test_a_ledger_in_postgresql_opens_whole_and_is_added_to(release, machine, postgres):
    address = postgres.restore(release / "postgresql.sql")
    machine.environment["GIVEWAY_DATABASE"] = address
    old = postgresql.rows_in(address)
    assert all(old.values())

    assert_kept(kept(release, "postgresql.json"), postgresql.answers(machine, address))

    _assert_rows_kept(old, postgresql.rows_in(address))
    with contextlib.closing(Ledger(address)) as ledger, ledger.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "ledger_version"})
        assert compare_metadata(context, tables.metadata) == []
    state.serve(machine, release / "state/policy.yaml")
    machine.submit("true", "--name added").reaches("done")
    state.stop(machine)
    assert [run["name"] for run in postgresql.rows_in(address)["runs"]].count("added") == 1


def _restore_state(release, machine):
    shutil.copytree(release / "state", machine.home.path)
    with folders.opened(machine.home.database) as database, database:
        database.execute("UPDATE jobs SET uid = ?", [os.geteuid()])
    return kept(release, "answers.json")


def assert_kept(old, new):
    assert stored.cut_to(old, new) == old


def test_a_state_folder_opens_whole_and_its_jobs_go_on(release, machine):
    answers = _restore_state(release, machine)
    assert_kept(answers["report"], state.statement(machine))

    state.serve(machine, next(release.glob("state/policy.yaml"), release / "policy.yaml"))

    for job, told in state.answers(machine, answers["jobs"]).items():
        old = answers["jobs"][job]
        if old["why"]["state"] == "waiting":  # A new server may say again why it waits.
            del told["why"]["decisions"][len(old["why"]["decisions"]) :]
        assert_kept(old, told)
    assert Job(machine, "6").reaches("done").output().endswith("again\n")
    assert Job(machine, "5")["reason"]["kind"] == "cards-closed"
    machine.giveway("drain", "--undo", "3")
    assert Job(machine, "5").reaches("done").output().endswith("resumed from 41\n")
    assert machine.submit("true").reaches("done").id == answers.get("next", "7")
    runs_before = sum(line["runs"] for line in answers["report"])
    assert sum(line["runs"] for line in state.statement(machine)) == runs_before + 3


@having("state/hooks")
def test_sweeps_gates_hooks_drains_and_verdicts_go_on(release, machine):
    answers = _restore_state(release, machine)
    assert_kept(answers["ledgers"], state.ledgers(machine, machine.home.cluster_ledger))

    state.serve(machine, release / "state/policy.yaml")

    assert_kept(answers["calendar"], state.calendar(machine))
    assert state.TOKEN in machine.giveway("dashboard").stdout
    log = machine.home.run_folder("8", 1) / "hooks.log"
    eventually(lambda: log.exists() and "hook called" in log.read_text())
    machine.giveway("rerun", "--failed", "7")
    assert Job(machine, "7.2").reaches("done", attempt=2).output().endswith("2 kept too\n")
    machine.giveway("release", "9")
    assert Job(machine, "9")["reason"]["kind"] == "dependency"
    machine.giveway("drain", "--undo", "3")
    assert Job(machine, "10.3").reaches("done").output() == "task 3\n"
    assert Job(machine, "10")["task_numbers"] == {"done": "1,3", "cancelled": "2"}
    assert Job(machine, "11")["reason"]["kind"] == "not-before"


@having("slurm-job.json")
def test_a_job_that_waits_on_slurm_runs_and_one_that_ran_is_known(release, tmp_path):
    old = kept(release, "slurm-job.json")
    folder = folders.unpack(old["files"], tmp_path)

    with slurm.in_the_home(folder):
        now = folders.anonymous(json.dumps(slurm.first_task()), folder)
        slurm.start_task(folder, 2)
        record = slurm.the_record()

    assert_kept(old["first task"], json.loads(now))
    assert (folder / "7.2.log").read_text() == "7.2 0.01 kept\n"
    assert Path(record.checkpoint_folder("7", 2), "lr").read_text() == "0.01\n"
    [hook] = re.findall(r"-m (\S+)", (record.path / "giveway-on-exit.sh").read_text())
    assert importlib.util.find_spec(hook)


@having("slurm-server.json")
@in_a_loop
async def test_a_slurm_server_goes_on_from_its_state_and_users_read_its_file(release, tmp_path):
    old = kept(release, "slurm-server.json")
    folder = folders.unpack(old["files"], tmp_path)
    written = json.loads((folder / "state.json").read_text())

    assert_kept(old["shown"], slurm.shown_to_users(folder, old["started_at"]))
    assert _in_full(written, StateFile(folder / "state.json").stored) == written
    async with serving(FakeSlurm(), folder, "teams: [cut short") as served:
        assert served.driver.engine.policy.teams["vision"].limit


@having("users-files.json")
def test_a_users_calls_default_and_trainings_are_found(release, tmp_path):
    old = kept(release, "users-files.json")
    folder = folders.unpack(old["files"], tmp_path)
    calls = {
        name: [folders.located(word, folder) for word in command]
        for name, command in old["calls"].items()
    }

    def outcome(name, attempt=1):
        return read_outcome(users.outcome_of(calls[name], attempt), "7")

    assert outcome("returns").value == 1024
    assert isinstance(outcome("raises").error, ValueError)
    # A function that was copied needs the same version of Python, as the manual says.
    name, value = ("copied", 27) if old["python"] == [*sys.version_info[:2]] else ("returns", 1024)
    users.make_call(calls[name], attempt=2)
    assert outcome(name, attempt=2).value == value
    with users.as_a_users_home(folder):
        assert saved_default() == users.DEFAULT
    assert "2 attempts in a row" in users.note_no_progress(folder / "saves")
    assert users.train(folder / "saves", 20, attempt=2) == "20"


@pytest.mark.frameworks
def test_checkpoints_resume(release, tmp_path):
    need("torch")
    from tests.released.frameworks import small_training

    folder = shutil.copytree(release / "checkpoints", tmp_path / "checkpoints")

    step, saved = Checkpoints(folder / "loop").latest()
    training, model, _ = small_training(folder / "pytorch")

    assert (step, (saved / "state").read_text()) == (41, "weights")
    assert (training.step, model.weight.tolist()) == (3, kept(release, "weights.json"))
    assert list(training.batches("abcde")) == ["d", "e"]


@pytest.mark.frameworks
@having("trainings.json")
@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_a_trainer_ends_as_if_it_had_never_stopped(release, name, tmp_path, give_notice):  # noqa: F811
    need(name)
    from tests.released import frameworks

    shutil.copytree(release / "checkpoints" / name, tmp_path, dirs_exist_ok=True)

    resumed = getattr(frameworks, name)(pytest.fail)

    _assert_same_end(kept(release, "trainings.json")[name], resumed, frameworks.SAVED_AT)


@pytest.mark.slow
@pytest.mark.frameworks
@having("checkpoints/deepspeed")
def test_deepspeed_ends_as_if_it_had_never_stopped(release, tmp_path):
    need("deepspeed")
    from tests.released import frameworks

    shutil.copytree(release / "checkpoints/deepspeed", tmp_path, dirs_exist_ok=True)

    resumed = frameworks.deepspeed(tmp_path)

    _assert_same_end(kept(release, "trainings.json")["deepspeed"], resumed, frameworks.SAVED_AT)


def _assert_same_end(whole, resumed, saved_at):
    assert resumed.pop("steps") == whole.pop("steps")[saved_at:]
    assert resumed == pytest.approx(whole, rel=1e-5)
