"""Bounding the TokenReviews that the senders of reports can cause."""

import hashlib
from typing import Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")

_VERDICT_LASTS = 60.0
_FAILURES_AT_ONCE, _FAILURES_A_SECOND = 200, 5
_MOST_REMEMBERED = 50_000


class TokenReviewCache(Generic[T]):
    """A good token is reviewed once a minute. Bad ones use up their address's allowance.

    A review is charged before it is made, so that a flood cannot fill the queue, and is given back
    if the token was good, since many pods may share an address.
    """

    def __init__(self) -> None:
        self._good: dict[bytes, tuple[float, T]] = {}
        self._paid_off_at: dict[str, float] = {}

    def known(self, token: str, now: float) -> T | None:
        found = self._good.get(_digest(token))
        return found[1] if found and now < found[0] else None

    def charge(self, address: str, now: float) -> bool:
        """False if the address has to wait."""
        paid_off_at = max(self._paid_off_at.get(address, now), now)
        if round((paid_off_at - now) * _FAILURES_A_SECOND) >= _FAILURES_AT_ONCE:
            return False
        _remember(self._paid_off_at, address, paid_off_at + 1 / _FAILURES_A_SECOND)
        return True

    def passed(self, token: str, verdict: T, address: str, now: float) -> None:
        _remember(self._good, _digest(token), (now + _VERDICT_LASTS, verdict))
        if address in self._paid_off_at:
            self._paid_off_at[address] -= 1 / _FAILURES_A_SECOND


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _remember(known: dict[K, T], key: K, value: T) -> None:
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known[key] = value
