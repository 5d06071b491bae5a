"""This module reads one moment's values: a scrape, or a saved answer to an instant query."""

import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from giveway._protocol.errors import UserError
from giveway._sources.telemetry.series import MEMORY, SIGNALS, Telemetry

Sample = tuple[str, Mapping[str, str], float]
"""A metric's name, its labels and its value."""

MAX_SCRAPE_MIB = 64
_MAX_LINE_LENGTH = 1 << 16
_DCGM_LINE = re.compile(r"^[ \t]*DCGM_FI_\w+[ \t]*[{ ]", re.MULTILINE)


class _InstantSeries(Struct):
    """This is one series in the answer to an instant query."""

    metric: dict[str, str]
    value: tuple[float, str]


class _Vector(Struct):
    """This is the `data` of the answer to an instant query."""

    result: list[_InstantSeries]


def is_scrape(text: str) -> bool:
    return _DCGM_LINE.search(text) is not None


def samples_of_scrape(text: str, source: str) -> Iterator[Sample]:
    """Yield DCGM's samples. Each line is parsed alone, so that an error can name it."""
    for number, line in enumerate(text.splitlines(), 1):
        if not _DCGM_LINE.match(line):
            continue
        if len(line) > _MAX_LINE_LENGTH:
            raise UserError(f"{source}, line {number}: a sample may be 64 KiB long at most.")
        try:
            [family] = text_string_to_metric_families(line)
            [sample] = family.samples
        except (ValueError, IndexError, OverflowError):
            raise UserError(
                f"{source}, line {number}: this is not a whole sample. Save the scrape again."
            ) from None
        yield sample.name, sample.labels, sample.value


def samples_of_answer(data: object, source: str) -> list[Sample]:
    """Return the samples in the `data` of a saved answer from Prometheus."""
    samples: list[Sample] = []
    try:
        for series in msgspec.convert(data, _Vector).result:
            _, value = series.value
            samples.append((series.metric.get("__name__", ""), series.metric, float(value)))
    except (msgspec.ValidationError, ValueError):
        samples = []
    if not any(name for name, _, _ in samples):
        raise UserError(
            f"{source}: a saved answer from Prometheus must be to an instant query for a metric's "
            "name. For history, give --prometheus URL."
        )
    return samples


def snapshot_of(samples: Iterable[Sample], at: float) -> Telemetry:
    """Return a Telemetry with one span of no length, in which each value is both peak and mean."""
    telemetry = Telemetry([(at, at)])
    for name, labels, value in samples:
        # Any of DCGM's metrics shows that the device exists, even one that is not read.
        series = telemetry.series_for(labels) if name.startswith("DCGM_FI_") else None
        if series and (name in SIGNALS or name == MEMORY):
            series.add(0, name, "max", value)
            series.add(0, name, "avg", value)
    return telemetry
