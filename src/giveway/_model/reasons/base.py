"""This module holds the base of all reasons, and the phrases that several of them use."""

from msgspec import Struct

from giveway._model.calendar import Period
from giveway._protocol.units import count_of, show_duration

_JOBS_NAMED = 4


def name_jobs(ids: tuple[str, ...]) -> str:
    text = "jobs " if len(ids) > 1 else "job "
    text += ", ".join(ids[:_JOBS_NAMED])
    if len(ids) > _JOBS_NAMED:
        text += f" and {len(ids) - _JOBS_NAMED} more"
    return text


NodeCounts = tuple[tuple[str, int], ...]
"""How many nodes each objection rules out."""


def describe_nodes(counts: NodeCounts) -> str:
    return "; ".join(f"{count_of(count, 'node')}: {objection}" for objection, count in counts)


def describe_period(period: Period, now: float) -> str:
    text = period.title
    times = []
    if not period.has_begun(now):
        times.append(f"begins in {show_duration(period.starts_at - now)}")
    if period.ends_at is None:
        times.append("has no set end")
    elif now < period.ends_at:
        times.append(f"ends in {show_duration(period.ends_at - now)}")
    return f"{text}, which {' and '.join(times)}" if times else text


class Reason(Struct, frozen=True, tag_field="kind"):
    """This is the base of all reasons. A reason's `kind` is its tag, which is public."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def describe(self, now: float) -> str:
        raise NotImplementedError
