"""One moment's values: a scrape of the exporter, or a saved answer to an instant query."""

import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from giveway._protocol.errors import UserError
from giveway._sources.telemetry.series import MEMORY, SIGNALS, Telemetry

Sample = tuple[str, Mapping[str, str], float]

MAX_SCRAPE_MIB = 64
_LONGEST_SAMPLE = 1 << 16
_A_DCGM_LINE = re.compile(r"^[ \t]*DCGM_FI_\w+[ \t]*[{ ]", re.MULTILINE)


class _Series(Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Vector(Struct):
    result: list[_Series]


def is_scrape(text: str) -> bool:
    return _A_DCGM_LINE.search(text) is not None


def samples_of_scrape(text: str, source: str) -> Iterator[Sample]:
    for number, line in enumerate(text.splitlines(), 1):
        if _A_DCGM_LINE.match(line):
            if len(line) > _LONGEST_SAMPLE:
                raise UserError(f"{source}, line {number}: a sample may be 64 KiB long at most.")
            try:
                [[sample]] = (family.samples for family in text_string_to_metric_families(line))
            except (ValueError, IndexError, OverflowError):
                raise UserError(
                    f"{source}, line {number}: this is not a whole sample. Save the scrape again."
                ) from None
            yield sample.name, sample.labels, sample.value


def samples_of_answer(data: object, source: str) -> list[Sample]:
    try:
        found = msgspec.convert(data, _Vector).result
        samples = [(s.metric.get("__name__", ""), s.metric, float(s.value[1])) for s in found]
    except (msgspec.ValidationError, ValueError):
        samples = []
    if not any(name for name, _, _ in samples):
        raise UserError(
            f"{source}: of Prometheus' answers, only that to an instant query for a metric's name "
            "can be read. For history, give --prometheus URL."
        )
    return list(samples)


def snapshot_of(samples: Iterable[Sample], at: float) -> Telemetry:
    telemetry = Telemetry([(at, at)])
    for name, labels, value in samples:
        track = telemetry.series_for(labels) if name.startswith("DCGM_FI_") else None
        if track and (name in SIGNALS or name == MEMORY):
            track.add(0, name, "max", value)
            track.add(0, name, "avg", value)
    return telemetry
