"""What a release stores: how `keep` makes each kind, and how the tests read it back."""

import json

import msgspec
from msgspec import inspect

from giveway._kube.stored.binding_record import Signer, StoredBindingRecord
from giveway._kube.stored.restart_record import StoredRestartRecord
from giveway._model.events import PersistentState
from giveway._model.job import Job
from tests.released.surface import REASONS

SEALER, POD = Signer(b"the key of the tests", 0), "a-pods-uid"
RECORDS = {
    "job": Job,
    "pod": StoredBindingRecord,
    "past": StoredRestartRecord,
    "memory": PersistentState,
} | {f"reason {tag}": kind for tag, kind in REASONS.items()}
_PLAIN = {inspect.BoolType: True, inspect.IntType: 7, inspect.FloatType: 7.5, inspect.StrType: "x"}


def filled(kind):
    """A value of the type as it is stored, with something in every field."""
    return _filled(inspect.type_info(kind))


def _filled(about):
    match about:
        case inspect.StructType():
            tag = {about.tag_field: about.tag} if about.tag_field else {}
            fields = {each.encode_name: _filled(each.type) for each in about.fields}
            return list(fields.values()) if about.array_like else tag | fields
        case inspect.NamedTupleType():
            return [_filled(each.type) for each in about.fields]
        case inspect.UnionType():
            return _filled(about.types[0])
        case inspect.EnumType():
            return list(about.cls)[-1].value
        case inspect.DictType():
            return {_filled(about.key_type): _filled(about.value_type)}
        case inspect.TupleType():
            return list(map(_filled, about.item_types))
        case inspect.CollectionType():
            return [_filled(about.item_type)]
    return _PLAIN[type(about)]


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def answers(machine, jobs):
    """What users can read of a state folder."""

    def told(job):
        story = json.loads(machine.giveway("why", job, "--json").stdout)
        return {"why": _lasting(story), "logs": machine.giveway("logs", job).stdout}

    return {job: told(job) for job in jobs}


def statement(machine):
    words = ("report", "--json", "--since=2020-01", "--until=2100-01", "--by=team,tier")
    return json.loads(machine.giveway(*words).stdout)["lines"]


def _lasting(tree):
    """Without wording, and what changes by itself."""
    if isinstance(tree, dict):
        return {key: _lasting(inner) for key, inner in tree.items() if key not in ("now", "text")}
    return list(map(_lasting, tree)) if isinstance(tree, list) else tree


def cut_to(old, new):
    """`new`, without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


def small_training(folder):
    import torch

    from giveway.checkpoint.pytorch import Training

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return Training({"model": model, "optimizer": optimizer}, folder=folder), model, optimizer
