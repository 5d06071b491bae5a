"""This module makes the JSON Schema of a policy file, for editors, from the policy's structs."""

import ast
import inspect
import itertools
from functools import cache
from types import GenericAlias
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.inspect import BoolType, DictType, StructType, Type

from giveway._policy import schema
from giveway._policy.notations import Notation, keys_of, notation_of


def policy_json_schema() -> dict[str, Any]:
    made = msgspec.json.schema(_written_type(msgspec.inspect.type_info(schema.Policy)))
    definitions = made.pop("$defs")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **inlined(made, definitions),
        "title": "Giveway policy",
    }


def inlined(part: Any, definitions: dict[str, Any]) -> Any:
    """Write each section in its place, so that programs find its keys under `properties`."""
    if isinstance(part, list):
        return [inlined(each, definitions) for each in part]
    if not isinstance(part, dict):
        return part
    part = {key: inlined(value, definitions) for key, value in part.items()}
    if reference := part.pop("$ref", None):
        part |= inlined(definitions[reference.rpartition("/")[2]], definitions)
    match part.get("anyOf"):
        case [{"type": "object"} as section, {"type": "null"}]:
            del part["anyOf"]
            part |= section | {"type": ["object", "null"]}
    return part


def _written_type(field_type: Type) -> Any:
    """Return a type as the file has it, where a duration is text and a section may be empty."""
    match notation_of(field_type):
        case Notation(written=written):
            return written
        case StructType(cls=struct):
            return _written_struct(struct) | None
        case DictType(value_type=value_type, max_length=limit):
            mapping = GenericAlias(dict, (str, _written_type(value_type)))
            return Annotated[mapping, Meta(max_length=limit)] | None
        case BoolType():
            return bool
    raise TypeError(f"{field_type} has no notation")


@cache
def _written_struct(struct: type) -> Any:
    fields = []
    for field in keys_of(msgspec.inspect.type_info(struct)):  # type: ignore[arg-type]
        description = Meta(description=_description(struct, field.name))
        # The struct's own defaults are left out, since they are not in the file's units.
        is_required = struct is schema.CalendarEntry and field.name in ("start", "duration")
        default = msgspec.NODEFAULT if is_required else msgspec.UNSET
        fields.append((field.name, Annotated[_written_type(field.type), description], default))
    return msgspec.defstruct(struct.__name__, fields, kw_only=True, forbid_unknown_fields=True)


def _description(struct: type, field: str) -> str | None:
    found = (_field_docstrings().get((owner.__name__, field)) for owner in struct.__mro__)
    return next(filter(None, found), None)


@cache
def _field_docstrings() -> dict[tuple[str, str], str]:
    """Return the docstrings by struct and field. Python keeps them only in the source."""
    docstrings = {}
    for struct in ast.parse(inspect.getsource(schema)).body:
        if isinstance(struct, ast.ClassDef):
            for pair in itertools.pairwise(struct.body):
                match pair:
                    case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(docstring))):
                        docstrings[struct.name, field] = docstring
    return docstrings
