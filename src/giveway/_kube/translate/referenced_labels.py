"""This module tracks which pod labels some pod's affinity or spread refers to.

The engine is told of no other labels, so that pods which differ only in those count as alike.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from giveway._model.constraints import Constraints, Labels, Op

LabelRef = tuple[str, str | None]
"""A label's key, with one value, or with None for any value."""

_OTHER_VALUE = ":other"
"""This stands for all the values of a key that no rule tells apart."""


def label_refs_of(constraints: Constraints) -> Iterator[LabelRef]:
    """Yield the real labels that a pod's rules refer to."""
    terms = (
        *constraints.affinity,
        *constraints.anti_affinity,
        *(rule.term for rule in constraints.spread),
        *(term for _, term in constraints.preferred_pods),
    )
    for term in terms:
        for requirement in term.requirements:
            if requirement.key.startswith(":"):
                continue
            if requirement.op in (Op.IN, Op.NOT_IN):
                yield from ((requirement.key, value) for value in requirement.values)
            else:
                yield requirement.key, None


class ReferencedLabels:
    """This counts, for each label, the pods whose rules refer to it."""

    def __init__(self) -> None:
        self._counts: Counter[LabelRef] = Counter()
        self._new: set[LabelRef] = set()

    def update(self, old: frozenset[LabelRef], new: frozenset[LabelRef]) -> None:
        """Replace the references of one pod."""
        self._new.update(ref for ref in new if ref not in self._counts)
        self._counts.update(new)
        for ref in old:
            self._counts[ref] -= 1
            if not self._counts[ref]:
                del self._counts[ref]

    def take_new(self) -> set[LabelRef]:
        """Return the labels that have come to be referred to since the last call."""
        new = self._new
        self._new = set()
        return new

    def filter(self, labels: Mapping[str, str]) -> Labels:
        """Return those of a pod's labels that the engine has to know."""
        if not self._counts:
            return ()
        referenced = []
        for key, value in sorted(labels.items()):
            if (key, value) in self._counts:
                referenced.append((key, value))
            elif (key, None) in self._counts:
                referenced.append((key, _OTHER_VALUE))
        return tuple(referenced)


def matches_any(labels: Mapping[str, str], refs: set[LabelRef]) -> bool:
    return any((key, value) in refs or (key, None) in refs for key, value in labels.items())
