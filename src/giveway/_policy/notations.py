"""This module defines the kinds of value in a policy, such as durations and quotas.

Each kind is a type for the fields in `schema`. It carries a Notation, which says how such a value
is written in the file, and how it is read.
"""

import re
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta
from msgspec.inspect import Field, Metadata, StructType, Type, UnionType, type_info

from giveway._model.mig import parse_profile
from giveway._model.resources import ALL_MODELS, CPUS, JOBS, MEMORY, WHOLE, Amounts
from giveway._policy.document import MAX_NUMBER, Value
from giveway._protocol.units import parse_memory

T = TypeVar("T")

_MAX_CURRENCY_LENGTH = 4
_MIN_WEIGHT = 1e-6
_DAY = 86400
_LATEST_SECOND = 1e11
_NOT_MODELS = (CPUS, MEMORY, JOBS, "cpu")


class Notation(NamedTuple):
    """A notation is a way to write a value in the file."""

    written: Any
    """The type that editors are told to expect."""
    read: Callable[[Value], Any]


def _notation(written: Any, read: Callable[[Value], Any]) -> Meta:
    return Meta(extra={"in_file": Notation(written, read)})


def written_as(section: Any) -> Meta:
    """Mark a field that has another shape in the file than in its struct."""
    return Meta(extra={"in_file": type_info(section)})


def one_of(choices: type[StrEnum]) -> Meta:
    """Mark a field whose value is one of a few words."""
    words = tuple(choice.value for choice in choices)

    def read(value: Value) -> str:
        word = value.name().lower().replace("_", "-")
        if word not in words:
            value.fail(f"'{value.name()}' is not a choice. Write {' or '.join(words)}.")
        return word

    return _notation(Literal[words], read)


def notation_of(field_type: Type) -> Notation | Type:
    """Return a field's notation, or else the type of the section or flag that the file has."""
    match field_type:
        case Metadata(extra={"in_file": Notation() | Type() as in_file}):
            return in_file
        case UnionType(types=(stated, _)):
            # The other type is None, which stands for a key that is left out.
            return notation_of(stated)
    return field_type


def keys_of(section: StructType) -> list[Field]:
    """Return the fields of a struct that are keys of the file."""
    return [field for field in section.fields if field.type != _DERIVED]


def _gpus(value: Value) -> int:
    return round(value.number() * WHOLE)


def _cpus(value: Value) -> int:
    cpus = round(value.number() * WHOLE)
    if not cpus:
        value.fail("this must be above 0. Leave it out for no limit.")
    return cpus


def _by_model(value: Value, read: Callable[[Value], T]) -> dict[str, T]:
    """Read either one value for all GPUs, or a mapping with one for each model."""
    if not value.is_mapping:
        return {ALL_MODELS: read(value)}
    for model, amount in value.items():
        if model in (ALL_MODELS, "default"):
            amount.fail("give either one number for all GPUs, or a number for each model.")
        if model.lower() in _NOT_MODELS:
            amount.fail("this counts only GPUs. Use cpu_limit, memory_limit or job_limit.")
    return {model: read(amount) for model, amount in value.items()}


def _quota(value: Value) -> Amounts:
    return _by_model(value, _gpus)


def _weight(value: Value) -> float:
    weight = value.number()
    if weight < _MIN_WEIGHT:
        value.fail("a weight must be above 0. To stop a team from borrowing, set its limit.")
    return weight


def _share(value: Value) -> int:
    share = _gpus(value)
    if not 0 < share < WHOLE:
        value.fail("a share of a card is from 0.001 to 0.999. Leave it out for whole cards.")
    return share


def _positive_duration(value: Value) -> float:
    seconds = value.duration()
    if not seconds:
        value.fail("this must be longer than 0. Leave it out to get the default.")
    return seconds


def _budget_amount(value: Value) -> float:
    amount = value.number()
    if not amount:
        value.fail("this must be above 0. To stop all borrowing, set a limit.")
    return amount


def _per_cent(value: Value) -> float:
    has_sign = isinstance(value.raw, str) and value.raw.endswith("%")
    number = value.with_raw(value.raw[:-1]).number() if has_sign else value.number()
    # Someone who writes 0.05 probably means 5%.
    may_be_a_fraction = number < 1 and not has_sign
    if may_be_a_fraction or not 0 < number <= 100:
        value.fail("this is in per cent, above 0 and up to 100. Write it like 5%.")
    return number


def _count(value: Value) -> int:
    count = value.integer()
    if count < 0:
        value.fail("this must be 0 or more.")
    return count


def _slices(value: Value) -> dict[str, int]:
    if not value.is_mapping:
        value.fail("write a number of slices for each profile, as in {1g.10gb: 14}.")
    slices = {}
    for name, count in value.items():
        try:
            profile = parse_profile(name)
        except ValueError as error:
            count.fail(str(error))
        if profile in slices:
            count.fail(f"the profile {profile} is named twice. Remove one.")
        slices[profile] = _count(count)
    return slices


def _cards(value: Value) -> tuple[int, ...]:
    if not isinstance(value.raw, list):
        value.fail("write a list of GPUs' numbers, as in [0, 1].")
    return tuple(_count(value.with_raw(raw)) for raw in value.raw)


def _not_empty(value: Value, read: Callable[[Value], tuple[object, ...]]) -> tuple[object, ...]:
    """Where no key stands for all, an empty list would be taken for all too."""
    if value.raw == []:
        value.fail("the list is empty. Leave it out to open all, or set automatic to false.")
    return read(value)


def _date_or_seconds(value: Value) -> str | float:
    """A date stays text, for `reservations` to read in the zone that another key names."""
    if isinstance(value.raw, str) and not re.fullmatch(r"[0-9]+(\.[0-9]+)?", value.raw):
        return value.raw
    if not isinstance(value.raw, str | int | float) or isinstance(value.raw, bool):
        value.fail("this is a date. Write it like 2027-01-12 14:00.")
    if not 0 <= float(str(value.raw)) <= _LATEST_SECOND:
        value.fail(f"seconds on a history's clock are from 0 to {_LATEST_SECOND:,.0f}.")
    return float(value.raw)


def _currency(value: Value) -> str:
    currency = value.name()
    if len(currency) > _MAX_CURRENCY_LENGTH:
        value.fail("write a symbol such as $, or a code such as EUR.")
    return currency


def _days(value: Value, minimum: int = 1) -> int:
    days, remainder = divmod(value.duration(), _DAY)
    if remainder or days < minimum:
        value.fail(f"this must be a whole number of days, at least {minimum}d. Write it like 90d.")
    return int(days)


def _mib_or_zero(value: Value) -> int:
    text = value.name()
    try:
        return 0 if text == "0" else parse_memory(text)
    except ValueError:
        value.fail("this is a size. Write it like 512M or 2G.")


def _mib(value: Value) -> int:
    mib = _mib_or_zero(value)
    if not mib:
        value.fail("this must be 1M or more.")
    return mib


_NUMBER = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]
_NAME = Annotated[str, Meta(min_length=1)] | int
_BY_MODEL = _NUMBER | dict[str, _NUMBER]
_DURATION = Annotated[
    Annotated[str, Meta(pattern="^[0-9.Pp]")] | Annotated[float, Meta(ge=0)],
    Meta(examples=["90s", "30m", "1h30m", "2d"]),
]
_MOMENT = Annotated[
    Annotated[str, Meta(min_length=1)] | Annotated[float, Meta(ge=0, le=_LATEST_SECOND)],
    Meta(examples=["2027-01-12 14:00", "2027-01-12T14:00:00Z"]),
]
_CURRENCY = Annotated[str, Meta(min_length=1, max_length=_MAX_CURRENCY_LENGTH)]

Name = Annotated[str, _notation(_NAME, Value.name)]
Names = Annotated[tuple[str, ...], _notation(list[_NAME], Value.names)]
Number = Annotated[float, _notation(_NUMBER, Value.number)]
Integer = Annotated[int, _notation(int, Value.integer)]
Count = Annotated[int, _notation(Annotated[int, Meta(ge=0)], _count)]
Slices = Annotated[dict[str, int], _notation(dict[str, Annotated[int, Meta(ge=0)]], _slices)]
Cards = Annotated[tuple[int, ...], _notation(list[Annotated[int, Meta(ge=0)]], _cards)]
OpenNodes = Annotated[
    tuple[str, ...], _notation(list[_NAME], partial(_not_empty, read=Value.names))
]
OpenCards = Annotated[
    tuple[int, ...], _notation(list[Annotated[int, Meta(ge=0)]], partial(_not_empty, read=_cards))
]
PerCent = Annotated[float, _notation(float | str, _per_cent)]
Duration = Annotated[float, _notation(_DURATION, Value.duration)]
PositiveDuration = Annotated[float, _notation(_DURATION, _positive_duration)]
Moment = Annotated[float, _notation(_MOMENT, _date_or_seconds)]
Days = Annotated[int, _notation(_DURATION, _days)]
MonthOrMoreDays = Annotated[int, _notation(_DURATION, partial(_days, minimum=31))]
Mebibytes = Annotated[int, _notation(str, _mib)]
MebibytesOrZero = Annotated[int, _notation(str | Annotated[int, Meta(ge=0, le=0)], _mib_or_zero)]
Gpus = Annotated[int, _notation(_NUMBER, _gpus)]
Cpus = Annotated[int, _notation(Annotated[float, Meta(gt=0, le=MAX_NUMBER)], _cpus)]
Share = Annotated[int, _notation(Annotated[float, Meta(ge=0.001, le=0.999)], _share)]
Quota = Annotated[Amounts, _notation(_BY_MODEL, _quota)]
Weights = Annotated[dict[str, float], _notation(_BY_MODEL, partial(_by_model, read=_weight))]
BudgetAmount = Annotated[float, _notation(_NUMBER, _budget_amount)]
Currency = Annotated[str, _notation(_CURRENCY, _currency)]
Derived = Annotated[bool, Meta(extra={"in_file": None})]
"""This marks a flag that the loader works out, and that is no key."""
_DERIVED = type_info(Derived)
