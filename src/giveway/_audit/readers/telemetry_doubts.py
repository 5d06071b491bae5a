"""This module says which of an audit's figures the warnings about its telemetry put in doubt."""

from collections.abc import Iterator

from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._sources.telemetry.series import Telemetry


def doubts_about_telemetry(telemetry: Telemetry | None) -> Iterator[Doubt]:
    # With no series at all, the doubt about the GPUs that were not measured says enough.
    if telemetry and telemetry.all_series() and telemetry.all_warnings():
        text = (
            "The telemetry may be partial or wrong, so idle GPUs may be missed. See the warnings "
            "about it."
        )
        yield Doubt(DoubtKind.UNMEASURED, [Figure.WASTE, Figure.USE], text)
