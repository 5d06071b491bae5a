"""A search's options, best first. A host is priced only once its floor could be the best."""

from collections.abc import Callable
from heapq import heappop, heappush

from giveway._engine.host import NodeInfo
from giveway._engine.one_host import Bound, Option


class Options:
    def __init__(self, price: Callable[[NodeInfo], Option | None]) -> None:
        self._price = price
        self._priced: list[Option] = []
        self._floors: list[Bound] = []

    def add(self, option: Option | None) -> None:
        if option:
            heappush(self._priced, option)

    def add_floor(self, floor: Bound) -> None:
        heappush(self._floors, floor)

    def pop(self) -> Option | None:
        self._price_up_to(None)
        return heappop(self._priced) if self._priced else None

    def has_better_than(self, option: Option) -> bool:
        self._price_up_to(option)
        return bool(self._priced) and self._priced[0] < option

    def _price_up_to(self, rival: Option | None) -> None:
        floors, priced = self._floors, self._priced
        while floors:
            best = priced[0] if priced and (rival is None or priced[0] < rival) else rival
            if best and (best.cost, best.left_over, best.newest, best.serial) < floors[0][:4]:
                return
            self.add(self._price(heappop(floors)[4]))
