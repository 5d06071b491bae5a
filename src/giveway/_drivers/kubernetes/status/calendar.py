"""This module shows the calendar: in the status, and by Events on pods and nodes."""

from collections.abc import Iterator
from datetime import UTC
from itertools import islice
from typing import NamedTuple, cast

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.objects.kinds import NODES
from giveway._policy.schema import MAX_RESERVATIONS
from giveway._protocol.dates import show_moment
from giveway._protocol.periods import WHO_STAYS, describe_displaced
from giveway._protocol.status import BookingStatus
from giveway._protocol.units import count_of
from giveway._service.reports import calendar_warnings

# The status has to fit in a ConfigMap, however many nodes are booked.
_MAX_LISTED = 500
_MAX_WARNINGS = 20

_SOON = 3600

_IN_THE_WAY = f"It is in the way of {{}}. {WHO_STAYS} Move it, or let it end, by then."
_LOSING_WORK = "It will be evicted for {}. It does not save on notice, so unsaved work is lost."


def abridged(calendar: list[BookingStatus]) -> list[BookingStatus]:
    """Return the calendar with its lists of nodes and of jobs cut short."""
    most = max(1, _MAX_LISTED // max(1, len(calendar)))
    entries = []
    for booking in calendar:
        lists = {key: value[:most] for key, value in booking.items() if isinstance(value, list)}
        devices = dict(islice(booking["devices"].items(), most))
        short = {**booking, **lists, "devices": devices, "node_count": len(booking["devices"])}
        entries.append(cast(BookingStatus, short))
    return entries


def with_failures(driver: KubernetesDriver, booking: BookingStatus) -> BookingStatus:
    """Add the jobs whose eviction for a period may fail their workloads."""
    evicted = map(driver.jobs.known.get, (*booking["leaving"], *booking["losing_work"]))
    may_fail = [each.job.id for each in evicted if each and not each.attributes.movable]
    return {**booking, "may_fail": may_fail}


def calendar_problems(driver: KubernetesDriver, calendar: list[BookingStatus]) -> list[str]:
    """Return what an administrator should see to, in the calendar and in nodes' annotations."""
    maintenance = driver.nodes.maintenance
    nodes_with: dict[str, list[str]] = {}
    for name, of_the_node in maintenance.problems.items():
        for problem in of_the_node:
            nodes_with.setdefault(problem, []).append(name)
    problems = [f"on {_some_nodes(names)}, {problem}" for problem, names in nodes_with.items()]
    if maintenance.left_out:
        problems.insert(
            0,
            f"the nodes state {count_of(maintenance.left_out, 'window')} of maintenance beyond "
            f"the earliest {MAX_RESERVATIONS}, and those come into force only as others end.",
        )
    problems += [
        f"reservations.{name} names cards, but the device plugin chooses a pod's. "
        "So it sets aside that many GPUs on each node, and not those very ones."
        for name, entry in driver.engine.policy.reservations.items()
        if entry.cards
    ]
    date = driver.clock.now() + driver.loop.date_ahead
    displaced = maintenance.displaced(driver.engine.policy, driver.nodes.by_name.values(), date)
    problems += [f"nodes' maintenance {describe_displaced(each, UTC)}." for each in displaced]
    return [*problems[:_MAX_WARNINGS], *calendar_warnings(calendar)[:_MAX_WARNINGS]]


def nodes_about_to_be_reserved(calendar: list[BookingStatus], date: float) -> set[str]:
    """Return the nodes of the teams' reservations that have begun, or soon will."""
    near = (each for each in calendar if each["team"] and each["starts_at"] < date + _SOON)
    return {name for booking in near for name in booking["devices"]}


def _some_nodes(names: list[str]) -> str:
    others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    return f"node {min(names)}{others}"


class _Warning(NamedTuple):
    """This is an Event to send. Its message has dates and no countdown, so that it never varies."""

    about: Pod | KubeNode
    reason: str
    message: str


class CalendarAnnouncer:
    """This warns each pod once of a period that bears on it, and each node of a bad annotation."""

    def __init__(self, driver: KubernetesDriver, writer: BackgroundWriter) -> None:
        self._driver = driver
        self._writer = writer
        self._sent: set[tuple[str, str]] = set()
        """The uids and messages of the warnings that still hold."""

    def update(self, calendar: list[BookingStatus]) -> None:
        warnings = {
            (warning.about.metadata.uid, warning.message): warning
            for warning in (*self._to_nodes(), *self._to_pods(calendar))
        }
        for key in warnings.keys() - self._sent:
            self._writer.event(*warnings[key], warning=True, once=True)
        self._sent = set(warnings)

    def _to_nodes(self) -> Iterator[_Warning]:
        for name, problems in self._driver.nodes.maintenance.problems.items():
            if node := self._driver.informers.get(NODES, "", name):
                yield from (_Warning(node, "InvalidMaintenance", each) for each in problems)

    def _to_pods(self, calendar: list[BookingStatus]) -> Iterator[_Warning]:
        for booking in calendar:
            period = _describe(booking)
            for job_ids, reason, message in (
                (booking["in_the_way"], "InTheWay", _IN_THE_WAY.format(period)),
                (booking["losing_work"], "WillBeCleared", _LOSING_WORK.format(period)),
            ):
                for desired in filter(None, map(self._driver.jobs.known.get, job_ids)):
                    live = (info.pod for info in desired.pods if info.is_live)
                    yield from (_Warning(pod, reason, message) for pod in live)


def _describe(booking: BookingStatus) -> str:
    team = booking["team"]
    what = f"reservation {booking['name']} of team {team}" if team else "maintenance"
    if booking["reason"]:
        what += f" ({booking['reason']})"
    return f"{what}, from {show_moment(booking['starts_at'], UTC)}"
