"""This module remembers which devices match which selectors, and has the rest evaluated.

A verdict is kept under as much of the device as the selector reads. So a selector on the product's
name is evaluated once for each product, however many devices there are.
"""

import re
import time
from collections.abc import Container, Sequence

from giveway._kube.translate.dra.cel.evaluator import Evaluation, Evaluator
from giveway._kube.translate.dra.cel.messages import DeviceView, Fault, Verdict
from giveway._kube.translate.dra.devices import PoolDevice

_MOST_VERDICTS_KEPT = 50_000

_INDEX = r"""\s*\[\??\s*["']([^"'\\]*)["']\s*\]"""
_FIELD = r"\s*\.\??\s*(\w+)\b(?!\s*[(/])"
_MENTION = re.compile(r"\bdevice\b")
_PLAIN_READ = re.compile(
    r"\bdevice\s*\.\s*(?:driver\b|allowMultipleAllocations\b"
    rf"|(attributes|capacity){_INDEX}(?:{_FIELD}|{_INDEX}))"
)


class _Selector:
    """This is one expression, with what is known of it."""

    def __init__(self, expression: str) -> None:
        self.verdicts: dict[DeviceView, Verdict] = {}
        self.wanted: dict[DeviceView, None] = {}
        self.fault: Fault | None = None
        reads = _PLAIN_READ.findall(expression)
        self._reads_anything = len(reads) != len(_MENTION.findall(expression))
        names = {(part, f"{domain}/{field or index}") for part, domain, field, index in reads}
        self._attributes = sorted(name for part, name in names if part == "attributes")
        self._capacities = sorted(name for part, name in names if part == "capacity")
        # To look up more names than a device has would cost more than to take all of its own.
        self._reads_anything |= len(names) > 32

    def view_of(self, device: PoolDevice) -> DeviceView:
        attributes, capacities = self._attributes, self._capacities
        if self._reads_anything:
            attributes = list(map(device.qualified, device.spec.attributes))
            capacities = list(map(device.qualified, device.spec.capacity))
        return DeviceView(
            device.driver,
            device.is_shared,
            tuple((name, *found) for name in attributes if (found := device.attribute(name))),
            tuple((name, has) for name in capacities if (has := device.capacity(name)) is not None),
        )


class Selectors:
    """These are all the selectors in use."""

    def __init__(self) -> None:
        self._selectors: dict[str, _Selector] = {}
        self._evaluator = Evaluator()
        self._wanting: set[str] = set()
        self._running: set[str] = set()

    def fault(self, expression: str) -> Fault | None:
        selector = self._selectors.get(expression)
        return selector.fault if selector else None

    def verdicts(self, expression: str, devices: Sequence[PoolDevice]) -> list[Verdict] | None:
        """Return a verdict on each device, or None until `collect` has named the expression."""
        selector = self._selectors.get(expression)
        if selector is None:
            selector = self._selectors[expression] = _Selector(expression)
        if selector.fault:
            return [False] * len(devices)
        views = [selector.view_of(device) for device in devices]
        if unknown := [view for view in views if view not in selector.verdicts]:
            selector.wanted.update(dict.fromkeys(unknown))
            self._wanting.add(expression)
            return None
        return [selector.verdicts[view] for view in views]

    def collect(self, deadline: float) -> set[str]:
        """Have what is wanted evaluated, and return the expressions of which more is now known.

        Only what begins now is waited for, so that a slow selector is not waited for twice.
        """
        begun = self._wanting - self._running
        self._wanting -= begun
        self._running |= begun
        for expression in sorted(begun):
            selector = self._selectors[expression]
            self._evaluator.begin(Evaluation(expression, list(selector.wanted)))
            selector.wanted = {}

        ended = set()
        while self._running:
            evaluation = self._evaluator.next_ended(deadline - time.monotonic() if begun else 0)
            if evaluation is None:
                break
            self._take(evaluation)
            begun.discard(evaluation.expression)
            ended.add(evaluation.expression)
        return ended

    def _take(self, evaluation: Evaluation) -> None:
        expression = evaluation.expression
        selector = self._selectors[expression]
        selector.verdicts.update(zip(evaluation.devices, evaluation.verdicts, strict=False))
        selector.fault = evaluation.fault
        # Whoever has wanted more meanwhile asks again.
        selector.wanted = {}
        self._wanting.discard(expression)
        self._running.remove(expression)

    def keep_only(self, expressions: Container[str]) -> None:
        for expression, selector in list(self._selectors.items()):
            if expression in self._running:
                continue
            if expression not in expressions:
                del self._selectors[expression]
                self._wanting.discard(expression)
            elif len(selector.verdicts) > _MOST_VERDICTS_KEPT:
                selector.verdicts = {}

    def retry(self) -> set[str]:
        """Forget that some expressions could not be run, and return those."""
        expressions = set()
        for expression, selector in self._selectors.items():
            if selector.fault and selector.fault.kind == "not-run":
                selector.fault = None
                expressions.add(expression)
        return expressions

    def close(self) -> None:
        self._evaluator.close()
