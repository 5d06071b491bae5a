"""The pod labels that some pod's rules ask about.

The engine is told of no others, so that pods which differ only in name count as alike.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from giveway._model.constraints import Constraints, Labels, Op

LabelRef = tuple[str, str | None]
"""A label's key, with a value or for any value."""

_ANOTHER_VALUE = ":other"


def label_refs_of(terms: Constraints) -> Iterator[LabelRef]:
    liked = (peers for _, peers in terms.preferred_pods)
    for peers in (
        *terms.affinity,
        *terms.anti_affinity,
        *(rule.term for rule in terms.spread),
        *liked,
    ):
        for check in peers.requirements:
            if check.key.startswith(":"):
                continue
            if check.op in (Op.IN, Op.NOT_IN):
                yield from ((check.key, value) for value in check.values)
            else:
                yield check.key, None


class ReferencedLabels:
    def __init__(self) -> None:
        self._uses: Counter[LabelRef] = Counter()
        self._new: set[LabelRef] = set()

    def update(self, old: frozenset[LabelRef], new: frozenset[LabelRef]) -> None:
        self._new.update(word for word in new if word not in self._uses)
        self._uses.update(new)
        for word in old:
            self._uses[word] -= 1
            if not self._uses[word]:
                del self._uses[word]

    def take_new(self) -> set[LabelRef]:
        new, self._new = self._new, set()
        return new

    def filter(self, labels: Mapping[str, str]) -> Labels:
        uses = self._uses
        return tuple(
            (key, value if (key, value) in uses else _ANOTHER_VALUE)
            for key, value in (sorted(labels.items()) if uses else ())
            if (key, value) in uses or (key, None) in uses
        )


def matches_any(labels: Mapping[str, str], words: set[LabelRef]) -> bool:
    return any(pair in words or (pair[0], None) in words for pair in labels.items())
