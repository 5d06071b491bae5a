"""These are the types of a release's stored records, and helpers to fill and compare them."""

import json
import typing

import msgspec
from msgspec import inspect

from giveway._drivers.local.mig.records import MigRecords
from giveway._drivers.local.runs.hooks import Call
from giveway._drivers.local.state.drains import Drains
from giveway._drivers.slurm.state import Stored
from giveway._kube.stored.binding_record import Signer, StoredBindingRecord
from giveway._kube.stored.ending import Ending
from giveway._kube.stored.mig_record import MigRecord
from giveway._kube.stored.restart_record import StoredRestartRecord
from giveway._kube.stored.status import StartEstimates
from giveway._kube.stored.suspension_mark import SuspensionMark
from giveway._model.events import PersistentState
from giveway._model.job import Job
from giveway._model.reasons import AnyReason
from giveway._store.records import WholeJob

REASONS = {kind.__struct_config__.tag: kind for kind in typing.get_args(AnyReason)}
SEALER, POD = Signer(b"the key of the tests", 0), "a-pods-uid"
RECORDS = {
    "job": Job,
    "pod": StoredBindingRecord,
    "past": StoredRestartRecord,
    "memory": PersistentState,
    "final record": WholeJob,
    "drains": Drains,
    "hook's ticket": Call,
    "machine's MIG layouts": MigRecords,
    "node's MIG change": MigRecord,
    "ending": Ending,
    "suspension": SuspensionMark,
    "start estimates": StartEstimates,
    "Slurm server's state": Stored,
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
        case inspect.TypedDictType():
            return {each.encode_name: _filled(each.type) for each in about.fields}
        case inspect.LiteralType():
            return about.values[-1]
        case inspect.AnyType():
            return "x"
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


def shape_of(kind):
    """Yield the path of each field of a type, and the path and value of each of its choices."""
    return _shape(inspect.type_info(kind), "")


def _shape(about, path):
    match about:
        case inspect.StructType() if about.cls in REASONS.values() and path:
            return  # Each reason is a record of its own.
        case inspect.StructType() | inspect.TypedDictType() | inspect.NamedTupleType():
            for each in about.fields:
                yield (inner := f"{path}.{each.encode_name}")
                yield from _shape(each.type, inner)
        case inspect.UnionType():
            for each in about.types:
                yield from _shape(each, path)
        case inspect.EnumType():
            yield from (f"{path} = {each.value}" for each in about.cls)
        case inspect.LiteralType():
            yield from (f"{path} = {each}" for each in about.values)
        case inspect.DictType():
            yield from _shape(about.value_type, f"{path}.*")
        case inspect.CollectionType():
            yield from _shape(about.item_type, f"{path}[]")


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def lasting(tree):
    """Without wording, and what changes by itself."""
    return without(tree, "now", "text")


def without(tree, *keys):
    if isinstance(tree, dict):
        return {key: without(inner, *keys) for key, inner in tree.items() if key not in keys}
    return [without(inner, *keys) for inner in tree] if isinstance(tree, list) else tree


def cut_to(old, new):
    """`new`, without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new
