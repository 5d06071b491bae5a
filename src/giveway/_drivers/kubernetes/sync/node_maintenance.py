"""This module gathers the maintenance in nodes' annotations into entries of the calendar."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from giveway._kube.objects.core import KubeNode
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.maintenance import (
    MAINTENANCE,
    MAX_WINDOWS,
    Window,
    parse_window,
    split_windows,
)
from giveway._kube.translate.resources import RESERVATION_TAINT
from giveway._model.resources import Node
from giveway._policy.displacement import find_displaced
from giveway._policy.schema import MAX_RESERVATIONS, CalendarEntry, Policy
from giveway._protocol.quoting import quoted
from giveway._protocol.status import DisplacedStatus


class _Stated(NamedTuple):
    """This is what one node's annotations say."""

    annotations: dict[str, str]
    windows: tuple[Window, ...]


_NOTHING = _Stated({}, ())


class NodeMaintenance:
    """This holds each node's windows. All of the nodes with the same window are one entry."""

    def __init__(self) -> None:
        self.entries: dict[str, CalendarEntry] = {}
        """The calendar's entries, by name, as of the last `refresh`."""
        self.problems: dict[str, tuple[str, ...]] = {}
        """By node, what is wrong with its annotations."""
        self.left_out = 0
        """How many windows have no entry yet, since there are too many."""
        self.refresh_at = math.inf
        self._stated: dict[str, _Stated] = {}
        self._is_first_list = True
        self._displaced: tuple[Policy, list[DisplacedStatus]] | None = None

    def update(self, name: str, node: KubeNode | None, date: float) -> None:
        """Take in a node that has changed or gone."""
        annotations = _our_annotations(node) if node else {}
        before = self._stated.get(name, _NOTHING)
        if annotations == before.annotations:
            return
        problems = [
            f"{quoted(key)} means nothing to Giveway. On a node, it reads {MAINTENANCE}."
            for key in annotations
            if key != MAINTENANCE
        ]
        windows = []
        texts = split_windows(annotations[MAINTENANCE]) if MAINTENANCE in annotations else []
        if len(texts) > MAX_WINDOWS:
            problems.append(f"{MAINTENANCE}: only its first {MAX_WINDOWS} windows count.")
        for text in texts[:MAX_WINDOWS]:
            try:
                window = parse_window(text)
            except ValueError as error:
                problems.append(f"{MAINTENANCE} is not in force: {error}")
                continue
            windows.append(window)
            # Maintenance that has taken place may be left in the annotation, so that is no slip.
            if window.end <= date and window not in before.windows and not self._is_first_list:
                problems.append(f"{MAINTENANCE} is not in force: {quoted(text)} is in the past.")
        self._stated.pop(name, None)
        self.problems.pop(name, None)
        if annotations:
            self._stated[name] = _Stated(annotations, tuple(windows))
        if problems:
            self.problems[name] = tuple(problems)
        self.refresh_at = -math.inf

    def refresh(self, date: float) -> bool:
        """Bring the entries up to date, and say whether they have changed."""
        self._is_first_list = False
        if date < self.refresh_at:
            return False
        nodes_of: dict[Window, list[str]] = {}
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
        self._displaced = None
        return self.entries != before

    def displaced(
        self, policy: Policy, nodes: Iterable[Node], date: float
    ) -> list[DisplacedStatus]:
        """Return the teams' reservations that a window leaves short in any period.

        The search is costly, so it is made again only for other windows or another policy.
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
        if key.startswith(PREFIX) and key != RESERVATION_TAINT
    }
    if MAINTENANCE in node.metadata.labels:
        found.setdefault(MAINTENANCE, node.metadata.labels[MAINTENANCE])
    return found


def _entry(window: Window, nodes: list[str]) -> CalendarEntry:
    return CalendarEntry(
        nodes=tuple(nodes),
        start=window.start,
        duration=window.duration,
        reason=window.reason,
        lead_time=window.lead_time,
    )
