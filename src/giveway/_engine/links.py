"""Choosing the best-connected cards of a node."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from giveway._model.resources import Links

_MOST_SETS_TRIED = 1000


def best_connected(links: Links, free: Sequence[int], count: int) -> tuple[int, ...]:
    """The best worst link, which sets a ring's pace; then the best sum; then the best left over."""

    def among(cards: Iterable[int]) -> list[int]:
        return [links[one][other] for one, other in itertools.combinations(cards, 2)]

    def merit(cards: tuple[int, ...]) -> tuple[int, int, int]:
        own, left = among(cards), among(card for card in free if card not in cards)
        return min(own, default=0), sum(own), sum(left)

    few = math.comb(len(free), count) <= _MOST_SETS_TRIED
    sets = itertools.combinations(free, count) if few else _grown(links, free, count)
    return max(sets, key=merit)


def _grown(links: Links, free: Sequence[int], count: int) -> Iterator[tuple[int, ...]]:
    """From each card, the set that comes of adding the best-connected next one."""
    for first in free:
        cards = [first]
        while len(cards) < count:
            ties = {card: [links[card][own] for own in cards] for card in free if card not in cards}
            cards.append(max(ties, key=lambda card: (min(ties[card]), sum(ties[card]))))
        yield tuple(sorted(cards))
