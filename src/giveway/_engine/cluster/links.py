"""This module chooses the best-connected devices of a node, by NVLink and PCIe."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from giveway._model.resources import Links

_MOST_SETS_TRIED = 1000


def best_connected(links: Links, free: Sequence[int], count: int) -> tuple[int, ...]:
    """Choose `count` of the free devices."""

    def links_among(devices: Iterable[int]) -> list[int]:
        return [links[one][other] for one, other in itertools.combinations(devices, 2)]

    def score(chosen: tuple[int, ...]) -> tuple[int, int, int]:
        own = links_among(chosen)
        left_over = links_among(device for device in free if device not in chosen)
        # The worst link sets the pace of a ring, so it counts first.
        return min(own, default=0), sum(own), sum(left_over)

    if math.comb(len(free), count) <= _MOST_SETS_TRIED:
        return max(itertools.combinations(free, count), key=score)
    return max(_greedy_sets(links, free, count), key=score)


def _greedy_sets(links: Links, free: Sequence[int], count: int) -> Iterator[tuple[int, ...]]:
    """Grow one set from each device, always adding the device that is best connected to it."""
    for first in free:
        chosen = [first]
        while len(chosen) < count:
            links_to_chosen = {
                device: [links[device][other] for other in chosen]
                for device in free
                if device not in chosen
            }
            score = {device: (min(own), sum(own)) for device, own in links_to_chosen.items()}
            chosen.append(max(score, key=score.__getitem__))
        yield tuple(sorted(chosen))
