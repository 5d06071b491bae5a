"""This module gives the timeline a period for GPUs that are drained, and in no calendar."""

from collections import Counter
from collections.abc import Iterable

from giveway._model.calendar import BookingView, Period
from giveway._model.resources import DeviceState, Node
from giveway._protocol.units import first_few
from giveway._service.clock import to_the_second
from giveway._service.fleet_forecast import BookedPeriod

_NAME = "drained GPUs"
"""No reservation has this name, since it has a space."""
_NODES_NAMED = 5


class DrainMeter:
    """A DrainMeter has one period for all drained GPUs, and begins another when they change."""

    def __init__(self) -> None:
        self.under_way: list[BookedPeriod] = []

    def look_at(
        self, nodes: Iterable[Node], bookings: Iterable[BookingView], now: float, date_ahead: float
    ) -> None:
        """Leave out the drained GPUs that are also in maintenance, so that none counts twice."""
        in_maintenance = [
            each.devices for each in bookings if each.period.has_begun(now) and not each.period.team
        ]
        devices: dict[str, tuple[int, ...]] = {}
        gpus = Counter[str]()
        for node in nodes:
            for number, device in enumerate(node.devices):
                if device.state is DeviceState.DRAINED and not any(
                    number in booked.get(node.name, ()) for booked in in_maintenance
                ):
                    devices[node.name] = (*devices.get(node.name, ()), number)
                    gpus[device.model] += device.slice.size
        if not gpus.total():
            self.under_way = []
        elif [devices] != [each.devices for each in self.under_way]:
            # The ledger knows a period by its date, which must come out the same at every look.
            starts_at = to_the_second(now + date_ahead) - date_ahead
            reason = f"closed to new jobs, on {first_few(sorted(devices), _NODES_NAMED)}"
            period = Period(_NAME, starts_at, None, reason=reason)
            self.under_way = [BookedPeriod(period, devices, dict(gpus))]
