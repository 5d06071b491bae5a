"""Each release's names are still there, and what it stored still opens."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from giveway._cli.main import COMMANDS
from giveway._kube.stored.restart_record import decode_records, encode_records
from giveway._policy.load import load_policy
from giveway.checkpoint import Checkpoints
from tests.checkpoint.runs import need
from tests.drivers.local.harness import Job
from tests.released import stored, surface
from tests.released.outputs import outputs
from tests.support import ROOT

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
REFERENCE = (ROOT / "docs/reference.md").read_text()


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def promised(*starts):
    lines = {line for path in RELEASES for line in (path / "surface.txt").read_text().splitlines()}
    found = {line for line in lines if line.startswith(starts)}
    assert found
    return found


def kept(release, name):
    return json.loads((release / name).read_text())


def test_commands_keys_and_outputs_are_still_there(machine):
    today = {*surface.commands(), *surface.names(), *outputs(machine)}

    assert promised("") - promised("giveway.") - today == set()
    fields = (line for line in today if re.match("json (?!simulate)", line))
    unlisted = {name for line in fields if not _is_listed(name := line.rpartition(".")[2])}
    assert unlisted == set()


def _is_listed(name):
    return re.search(rf"`{name}(\[\])?`", REFERENCE)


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
    assert all(map(_is_listed, surface.REASONS))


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
    if isinstance(record, tuple | list) and isinstance(old, list):
        return [_in_full(*pair) for pair in zip(old, record, strict=True)]
    return stored.cut_to(old, stored.as_json(record))


def test_a_state_folder_opens_whole_and_its_jobs_go_on(release, machine):
    shutil.copytree(release / "state", machine.home.path)
    with contextlib.closing(sqlite3.connect(machine.home.database)) as database, database:
        database.execute("UPDATE jobs SET uid = ?", [os.geteuid()])
    answers = kept(release, "answers.json")
    assert stored.cut_to(answers["report"], stored.statement(machine)) == answers["report"]

    machine.serve(4, (release / "policy.yaml").read_text())

    jobs = answers["jobs"]
    assert stored.cut_to(jobs, stored.answers(machine, jobs)) == jobs
    assert Job(machine, "6").reaches("done").output().endswith("again\n")
    assert Job(machine, "5")["reason"]["kind"] == "cards-closed"
    machine.giveway("drain", "--undo", "3")
    assert Job(machine, "5").reaches("done").output().endswith("resumed from 41\n")
    assert machine.submit("true").reaches("done").id == "7"
    runs_before = sum(line["runs"] for line in answers["report"])
    assert sum(line["runs"] for line in stored.statement(machine)) == runs_before + 3


@pytest.mark.frameworks
def test_checkpoints_resume(release, tmp_path):
    need("torch")
    folder = shutil.copytree(release / "checkpoints", tmp_path / "checkpoints")

    step, saved = Checkpoints(folder / "loop").latest()
    training, model, _ = stored.small_training(folder / "pytorch")

    assert (step, (saved / "state").read_text()) == (41, "weights")
    assert (training.step, model.weight.tolist()) == (3, kept(release, "weights.json"))
    assert list(training.batches("abcde")) == ["d", "e"]
