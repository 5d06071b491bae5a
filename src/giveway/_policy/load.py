"""This module reads the policy file, and refuses one that is not valid.

The structs in `schema` say which keys there are, and how each is read. Checks that involve several
keys come at the end, and those of the teams are in `team_faults`.
"""

import itertools
import re
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.inspect import BoolType, DictType, StructType, Type
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from giveway._policy.bounded_yaml import YamlLimitError, advice_on_syntax, load_yaml
from giveway._policy.document import Value
from giveway._policy.notations import Notation, keys_of, notation_of
from giveway._policy.reservations import complete_reservation
from giveway._policy.schema import DEFAULT_TIERS, Budget, Policy, Tier
from giveway._policy.team_faults import team_faults
from giveway._protocol.errors import UserError, suggest
from giveway._text import DamagedError, decode_text, unpacked_chunks

MAX_POLICY_BYTES = 4 << 20
_MAX_VALUE_LENGTH = 1000
_INDENTATION_OR_TAB = re.compile(r"^([ \t]*+[^\s#])|\t", re.MULTILINE)
_type_info = cache(msgspec.inspect.type_info)

Fields = dict[str, Any]
"""The keys that a section states, with their values in the policy's units."""


def load_policy(path: Path, remarks: list[str] | None = None) -> Policy:
    return parse_policy(decode_text(read_policy_bytes(path)), str(path), remarks)


def read_policy_bytes(path: Path) -> bytes:
    """Return the file's content, unpacked if it is compressed."""
    try:
        with path.open("rb") as file:
            content = b""
            for chunk in unpacked_chunks(file):
                content += chunk
                if len(content) > MAX_POLICY_BYTES:
                    break
    except DamagedError as error:
        raise UserError(f"{path}: {error}") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Name a policy file to read.") from None
    if len(content) > MAX_POLICY_BYTES:
        raise UserError(f"{path}: it is larger than 4 MiB. Is this the policy file?")
    return content


def parse_policy(text: str, source: str = "policy", remarks: list[str] | None = None) -> Policy:
    """Return the policy in some YAML. Errors call the file `source`, and doubts go in `remarks`."""
    document = parse_document(text, source)
    fields = read_section(document, Policy)
    fields["tiers"] = _with_built_in_tiers(fields.get("tiers", {}))
    fields["teams"] = with_defaults(fields.get("teams", {}), fields.get("team_defaults", {}))
    for_everyone = fields.get("user_defaults", {})
    fields["users"] = {name: for_everyone | own for name, own in fields.get("users", {}).items()}
    fields["reservations"] = {
        name: complete_reservation(name, fields["reservations"][name], entry)
        for name, entry in document.get("reservations").items()
    }
    policy = msgspec.convert(fields, Policy)
    _check_tiers(policy.tiers, document.get("tiers"))
    if fault := next(team_faults(policy), None):
        document.get("teams").get(fault.team).get(fault.key).fail(fault.problem)
    _check_default_tier(policy, document)
    if remarks is not None:
        remarks += document.remarks
    return policy


def with_plain_spaces(text: str) -> str:
    # Text that is copied from a web page often has these.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    # YAML allows a tab anywhere but in indentation, and the library hardly anywhere.
    return _INDENTATION_OR_TAB.sub(lambda found: found[1] or " ", text)


def parse_document(text: str, source: str) -> Value:
    try:
        return Value(load_yaml(with_plain_spaces(text), _MAX_VALUE_LENGTH), source)
    except YamlLimitError as error:
        Value(None, source, error.line).fail(str(error))
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem).split(" with value ")[0]
        Value(None, source, mark.line + 1).fail(f"{problem}. {advice_on_syntax(error)}")
    except YAMLError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{source}: this is not valid YAML ({cause}). Correct it.") from None


def read_section(value: Value, struct: type) -> Fields:
    """Return the keys that one section states, such as one team."""
    fields: Fields = _read(value, _type_info(struct))
    return fields


def _read(value: Value, field_type: Type) -> Any:
    """Return a part of the document as plain data, with only the keys that it states."""
    match notation_of(field_type):
        case Notation(read=read):
            return read(value)
        case StructType(cls=struct) as section:
            readers = {key.name: partial(_read, field_type=key.type) for key in keys_of(section)}
            if struct is Budget and not (value.is_mapping and value.fields(readers)):
                value.fail("write {gpu_hours: N} or {money: N}, for a month.")
            return value.fields(readers)
        case DictType(value_type=value_type, max_length=limit):
            if limit and value.is_mapping and len(value.raw) > limit:
                value.fail(f"there are more than {limit:,}. Merge some.")
            return {name: _read(item, value_type) for name, item in value.items()}
        case BoolType():
            return value.flag()
    raise TypeError(f"{field_type} has no notation")


def _with_built_in_tiers(stated: dict[str, Fields]) -> list[Fields]:
    """Naming only built-in tiers adjusts them. Any other name replaces the list."""
    built_in = {tier.name: msgspec.structs.asdict(tier) for tier in DEFAULT_TIERS}
    names = built_in if stated.keys() <= built_in.keys() else stated
    return [built_in.get(name, {"name": name}) | stated.get(name, {}) for name in names]


def with_defaults(stated: dict[str, Fields], defaults: Fields) -> dict[str, Fields]:
    # A default for reclaim_idle is not copied, since it would hide what a team's parent states.
    inherited = {key: value for key, value in defaults.items() if key != "reclaim_idle"}
    # Parents get no defaults: a default cap or limit would override what their children are given.
    parents = {team.get("parent") for team in stated.values()}
    return {name: team if name in parents else inherited | team for name, team in stated.items()}


# Checks across keys. Each takes the part of the document that an error should point into.


def _check_tiers(tiers: tuple[Tier, ...], section: Value) -> None:
    for above, tier in itertools.pairwise(tiers):
        if tier.protected and not above.protected:
            section.get(tier.name).fail(
                f"a protected tier cannot rank below the unprotected '{above.name}'. "
                "List tiers from the highest to the lowest."
            )
    for tier in tiers:
        if tier.overrides_budgets and not tier.protected:
            problem = "only a protected tier may override disruption budgets. Remove the key."
            section.get(tier.name).fail(problem)
        if tier.max_time_limit and (tier.default_time_limit or 0) > tier.max_time_limit:
            section.get(tier.name).fail("default_time_limit is above max_time_limit. Lower it.")


def _check_default_tier(policy: Policy, document: Value) -> None:
    if policy.tier(policy.default_tier):
        return
    names = [tier.name for tier in policy.tiers]
    stated = document.get("default_tier")
    if stated.raw is not None:
        stated.fail(f"there is no tier '{policy.default_tier}'. {suggest(stated.name(), names)}")
    built_in = [tier.name for tier in DEFAULT_TIERS]
    others = [name for name in names if name not in built_in]
    misspelt = [name for name in others if get_close_matches(name.lower(), built_in)]
    blamed = (misspelt or others)[0]
    suggestion = f"{suggest(blamed, built_in)} " if misspelt else ""
    document.get("tiers").get(blamed).fail(
        f"these tiers ({', '.join(names)}) replace critical, standard and experiment. {suggestion}"
        "Correct a misspelt name, or set default_tier to the tier of jobs that name none."
    )
