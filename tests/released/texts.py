"""These are the texts that are kept outside any file of Giveway's, such as in an annotation.

Each kind is a pair of functions. One writes a text as this version does. The other reads it as
this version does, and returns what it means, which has to stay the same for every released text.
"""

import io
import json
import pickle
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
from ruamel.yaml import YAML

from giveway._drivers.kubernetes.sync.gating.dependencies import Dependencies
from giveway._drivers.local.mig.records import MigRecords, stored_mig_records
from giveway._kube.objects.batch import JOBS
from giveway._kube.objects.meta import OwnerReference
from giveway._kube.stored import admission_rules, deadline_note, ending, mig_record, suspension_mark
from giveway._kube.stored.attempts_note import ATTEMPTS, AttemptsNote
from giveway._kube.translate import maintenance, steering
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.suspension import Owner
from giveway._model.mig_changes import CardChange, Cut, MigChange, MigStep
from giveway._model.reasons import Cancelled
from giveway._model.resources import Device, Node
from giveway._policy.declared.combining import Declaration, combine
from giveway._policy.load import load_policy, parse_policy
from giveway._protocol.task_numbers import TaskNumbers
from giveway._service.lazy_dashboard import port_of
from giveway._slurm import marks
from giveway.jobs import _call_files, _call_lines
from tests.released.stored import SEALER, as_json, filled

INPUTS = Path(__file__).with_name("inputs")
NOW = 1_790_000_000.0
_OWNER = Owner(JOBS, "lab", OwnerReference("Job", "train", "a-jobs-uid", "batch/v1"))
_CARD = CardChange(number=0, before=None, after=(Cut("3g.40gb", 0),))
_CHANGE = MigChange(node="n0", cards=(_CARD,), planned_at=NOW, by="ann", step=MigStep.CUTTING)


def _job(annotations, suspend):
    metadata = {"uid": _OWNER.uid, "resourceVersion": "1", "annotations": annotations}
    return {"metadata": metadata, "spec": {"suspend": suspend}}


def _ended_job():
    reason = msgspec.convert(filled(Cancelled), Cancelled)
    patch = suspension_mark.ending_patch(
        _OWNER, _job({}, False), ending.Ending(reason, NOW, 3), SEALER
    )
    return patch["metadata"]["annotations"] | {ATTEMPTS: AttemptsNote(3, NOW).encode()}


def _read_ended_job(annotations):
    patch, _ = suspension_mark.resuming_patch(_OWNER, _job(annotations, True), SEALER)
    return ending.ending_of(annotations), patch["spec"], AttemptsNote.read(annotations)


def _steered_job():
    keys = {"sweep": "rates", "task": "2", "tasks": "1-9:2,2", "at-once": "2", "hold": "ann"}
    keys |= {"after": steering.awaited_text(["prepare", "train.1,4-9"]), "after-any": "clean"}
    keys |= {"begin": steering.date_text(NOW), "requeue": steering.requeue_text("ann", NOW)}
    keys |= {"cancel": "true", "at-limit": "requeue", "at-preemption": "end", "at-reclaim": "end"}
    keys |= {"new-time-limit": steering.duration_text(90), "new-tier": "critical"}
    keys |= {"new-deadline": steering.date_text(NOW), "new-escalate": "standard"}
    return {PREFIX + key: text for key, text in keys.items()}


def _read_steered_job(keys):
    changed = steering.with_changes({}, steering.changes_in(keys))
    return steering.steering_of(keys), str(steering.tasks_of(keys)), changed


def _node():
    windows = [maintenance.Window(NOW, 3600, "new fans", 86400), maintenance.Window(NOW + 86400)]
    record = mig_record.MigRecord(_CHANGE, "giveway-1", config_before="all", offered_before={"": 1})
    return {
        maintenance.MAINTENANCE: maintenance.join_windows(list(map(str, windows))),
        mig_record.MIG_CHANGE: record.encode(),
    }


def _read_node(annotations):
    texts = maintenance.split_windows(annotations[maintenance.MAINTENANCE])
    windows = {window.name: window._asdict() for window in map(maintenance.parse_window, texts)}
    return windows, mig_record.parse_record("n0", annotations[mig_record.MIG_CHANGE])


def _deadline_note():
    note = msgspec.convert(filled(deadline_note.DeadlineNote), deadline_note.DeadlineNote)
    return {deadline_note.DEADLINE_NOTE: deadline_note.encode_note(note)}


_AWAITED = ("prepare", "broken", "train.1-2", "train.3")


def _ends():
    """The text is that of a leader which has read it, and still has jobs that wait."""
    known = Dependencies('{"lab/prepare":true,"lab/broken":false,"lab/train":["1-2","3","1-3"]}')
    known.watch("a watcher", "lab", steering.parse_awaited(" ".join(_AWAITED)))
    return known.encode()


def _read_ends(text):
    known, awaited = Dependencies(text), steering.parse_awaited(" ".join(_AWAITED))
    return {str(each): known.fate("lab", each).name for each in awaited}


def _read_objects(objects):
    declared = {"Team": [], "Reservation": []}
    for each in objects:
        declared[each["kind"]].append(Declaration(each["metadata"]["name"], each["spec"]))
    text, nodes = "teams: {research: {}}", [Node("n0", (Device(model="H100"),) * 8)]
    made = combine(parse_policy(text), text, *declared.values(), nodes, NOW)
    assert made.refusals() == []
    return made.policy.teams["ads"], made.policy.reservations


def _objects():
    documents = YAML(typ="safe").load_all(INPUTS / "objects.yaml")
    return json.loads(json.dumps(list(documents), default=str))


def _read_rules(text):
    policy = admission_rules.decode_rules(text)
    return policy.tiers, policy.default_tier, policy.teams


def _mig_layouts():
    record = MigRecords(_CHANGE, ("GPU-0",), {"GPU-0": _CARD.after}, "a boot").to_record()
    return {record.name: as_json(record.value)}


def _pods_call():
    with _call_lines.write_lines(log := io.BytesIO(), "mark") as file:
        _call_files.write_value(lambda: nullcontext(file), {"loss": 0.5})
    return {"call": _call_files.packed_call(partial(pow, 2, 10)), "log": log.getvalue().decode()}


def _read_pods_call(pod):
    outcome = _call_lines.outcome_in(pod["log"].encode(), "mark")
    call = _call_lines.unpack(pod["call"])
    # The header names a version of Python, which a test may not have. This call needs none.
    header, function = (pickle.load(call) for _ in range(2))
    return list(header), function(), _call_files.load_outcome(outcome, "7", "its log").value


KINDS = {
    "an ended Job": (_ended_job, _read_ended_job),
    "a steered Job": (_steered_job, _read_steered_job),
    "a node": (_node, _read_node),
    "a pod's deadline": (
        _deadline_note,
        lambda keys: deadline_note.decode_note(keys[deadline_note.DEADLINE_NOTE]),
    ),
    "a pod's time in the queue": (
        lambda: SEALER.sign_text("a-pods-uid", repr(NOW)),
        lambda text: float(SEALER.verify_text("a-pods-uid", text)),
    ),
    "a pod's call": (_pods_call, _read_pods_call),
    "the ends of Jobs": (_ends, _read_ends),
    "the rules of admission": (
        lambda: admission_rules.encode_rules(load_policy(INPUTS / "policy.yaml")),
        _read_rules,
    ),
    "Teams and Reservations": (_objects, _read_objects),
    "a machine's MIG layouts": (
        _mig_layouts,
        lambda facts: stored_mig_records(SimpleNamespace(value_of=facts.get)),
    ),
    "a Slurm job's comment": (
        lambda: marks.with_reclaim(marks.with_snooze("mine", NOW), marks.Reclaim(NOW + 9, "abc")),
        lambda comment: (marks.snoozed_until(comment), marks.reclaim_in(comment)),
    ),
    "a dashboard's token, which gives its port": (lambda: "a-token", port_of),
    "a set of tasks": (
        lambda: str(TaskNumbers.of([1, 2, 3, 7, 9, 11])),
        lambda text: list(TaskNumbers.parse(text)),
    ),
}


def meaning(name, text):
    return as_json(KINDS[name][1](text))
