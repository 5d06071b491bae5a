"""This module gathers the maintenance in nodes' annotations and cordons into the calendar."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from giveway._kube.objects.core import KubeNode
from giveway._kube.stored.mig_record import MIG_CHANGE
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.maintenance import (
    MAINTENANCE,
    MAX_WINDOWS,
    UNTIL_UNDONE,
    Window,
    is_until_undone,
    parse_window,
    split_windows,
)
from giveway._kube.translate.resources import RESERVATION_TAINT
from giveway._model.resources import Node
from giveway._policy.displacement import find_displaced
from giveway._policy.schema import MAX_RESERVATIONS, CalendarEntry, Policy
from giveway._protocol.quoting import quoted
from giveway._protocol.status import DisplacedStatus

_LONG_AGO = 3600
_NO_REASON = "no reason given"
_OLD_WINDOWS_STAY = "Until it is mended, the windows that the node had before stay in force."
_NODE_IS_CLOSED = "Until it is mended, the node gets no new pods."


class _Stated(NamedTuple):
    """This is what one node's annotations say."""

    annotations: dict[str, str]
    windows: tuple[Window, ...] = ()
    """Those that are in force."""
    last_good: tuple[Window, ...] = ()
    """Those that it had when its annotation last had no mistake."""
    problems: tuple[str, ...] = ()
    mistakes: tuple[str, ...] = ()
    """The problems that leave it unknown when the node is to be worked on."""


_NOTHING = _Stated({})


class NodeMaintenance:
    """This holds each node's windows. All of the nodes with the same window are one entry."""

    def __init__(self) -> None:
        self.entries: dict[str, CalendarEntry] = {}
        """The calendar's entries, by name, as of the last `refresh`."""
        self.problems: dict[str, tuple[str, ...]] = {}
        """By node, what is wrong with its annotations."""
        self.closed: set[str] = set()
        """The nodes that have a mistake in their annotation, and no good window to go back to."""
        self.left_out = 0
        """How many windows have no entry yet, since there are too many."""
        self.refresh_at = math.inf
        self._stated: dict[str, _Stated] = {}
        self._cordoned: set[str] = set()
        self._cordon_window: Window | None = None
        """This lasts for as long as any node is cordoned, if the policy has such nodes vacated."""
        self._is_first_list = True
        self._displaced: tuple[Policy, list[DisplacedStatus]] | None = None

    def update(self, name: str, node: KubeNode | None, date: float) -> None:
        """Take in a node that has changed or gone."""
        if bool(node and node.spec.unschedulable) != (name in self._cordoned):
            self._cordoned ^= {name}
            if self._cordon_window:
                self.refresh_at = -math.inf
        annotations = _our_annotations(node) if node else {}
        before = self._stated.get(name, _NOTHING)
        if annotations == before.annotations:
            return
        self._stated.pop(name, None)
        if annotations:
            self._stated[name] = self._read(annotations, before, date)
        self.refresh_at = -math.inf

    def _read(self, annotations: dict[str, str], before: _Stated, date: float) -> _Stated:
        problems = [
            f"{quoted(key)} means nothing to Giveway. On a node, it reads {MAINTENANCE}."
            for key in annotations
            if key != MAINTENANCE
        ]
        mistakes: list[str] = []
        windows = []
        texts = split_windows(annotations[MAINTENANCE]) if MAINTENANCE in annotations else []
        if len(texts) > MAX_WINDOWS:
            problems.append(f"{MAINTENANCE}: only its first {MAX_WINDOWS} windows count.")
        for text in texts[:MAX_WINDOWS]:
            try:
                window = parse_window(text)
            except ValueError as error:
                # To blank the annotation is to call the maintenance off.
                (mistakes if text else problems).append(f"{MAINTENANCE} is not in force: {error}")
                continue
            doubt = self._doubt_about(text, window, before, date)
            if doubt is None:
                windows.append(window)
            elif window.end <= date and all(each.end <= date for each in before.last_good):
                # It replaces nothing, and may have come with a node that was made from a copy.
                problems.append(f"{MAINTENANCE} is not in force: {doubt}")
            else:
                mistakes.append(f"{MAINTENANCE} is not in force: {doubt}")
        last_good = before.last_good if mistakes else tuple(windows)
        in_force = tuple({*windows, *last_good})
        return _Stated(annotations, in_force, last_good, tuple(problems), tuple(mistakes))

    def _doubt_about(self, text: str, window: Window, before: _Stated, date: float) -> str | None:
        """Say why a window's date looks mistyped, if it is new and does."""
        if any(window.start == known.start for known in before.windows):
            return None
        # Maintenance that has taken place may be left in the annotation, so that is no slip.
        if window.end <= date and not self._is_first_list:
            return f"{quoted(text)} is in the past."
        began_long_ago = window.start < date - _LONG_AGO
        if began_long_ago and window.duration is None and not is_until_undone(text):
            return (
                f"{quoted(text)} began over an hour ago and has no end, so its date may be "
                f"mistyped. Correct it, or write '{UNTIL_UNDONE}' after it to evict pods now."
            )
        return None

    def refresh(self, date: float, *, vacate_cordoned: bool = False) -> bool:
        """Bring the entries up to date, and say whether they have changed."""
        self._is_first_list = False
        vacates = vacate_cordoned and bool(self._cordoned)
        if vacates != (self._cordon_window is not None):
            self._cordon_window = Window(math.floor(date), None, "cordoned") if vacates else None
        elif date < self.refresh_at:
            return False
        nodes_of = {self._cordon_window: sorted(self._cordoned)} if self._cordon_window else {}
        for name in sorted(self._stated):
            for window in set(self._stated[name].windows):
                if date < window.end:
                    nodes_of.setdefault(window, []).append(name)
        in_order = sorted(nodes_of, key=lambda window: (window.start, window.end, window.reason))
        booked = in_order[:MAX_RESERVATIONS]
        self.left_out = len(in_order) - len(booked)
        self.refresh_at = min((window.end for window in booked), default=math.inf)
        before = self.entries
        self.entries = {window.name: _entry(window, nodes_of[window]) for window in booked}
        self._gather_problems(date)
        self.forget_displaced()
        return self.entries != before

    def _gather_problems(self, date: float) -> None:
        self.problems = {}
        self.closed = set()
        for name, stated in self._stated.items():
            if stated.mistakes and all(window.end <= date for window in stated.last_good):
                self.closed.add(name)
            effect = _NODE_IS_CLOSED if name in self.closed else _OLD_WINDOWS_STAY
            if found := (*stated.problems, *(f"{each} {effect}" for each in stated.mistakes)):
                self.problems[name] = found

    def forget_displaced(self) -> None:
        self._displaced = None

    def displaced(
        self, policy: Policy, nodes: Iterable[Node], date: float
    ) -> list[DisplacedStatus]:
        """Return the teams' reservations that a window leaves short in any period.

        The search is costly, so it is made again only for other windows, nodes or policy.
        """
        if self._displaced is None or self._displaced[0] is not policy:
            found = find_displaced(policy.reservations, self.entries, list(nodes), date)
            self._displaced = policy, [displaced for _, displaced in found]
        return self._displaced[1]


def _our_annotations(node: KubeNode) -> dict[str, str]:
    """Return the keys that an administrator may have meant for Giveway, even as a label."""
    found = {
        key: value
        for key, value in node.metadata.annotations.items()
        if key.startswith(PREFIX) and key not in (RESERVATION_TAINT, MIG_CHANGE)
    }
    if MAINTENANCE in node.metadata.labels:
        found.setdefault(MAINTENANCE, node.metadata.labels[MAINTENANCE])
    return found


def _entry(window: Window, nodes: list[str]) -> CalendarEntry:
    return CalendarEntry(
        nodes=tuple(nodes),
        start=window.start,
        duration=window.duration,
        reason=window.reason or _NO_REASON,
        lead_time=window.lead_time,
    )
