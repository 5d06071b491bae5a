"""This module limits the TokenReviews that the senders of reports can cause."""

import hashlib
from typing import Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")

_REVIEW_LASTS = 60.0
_FAILURE_BURST = 200
_FAILURES_PER_SECOND = 5
_MAX_ENTRIES = 50_000


class TokenReviewCache(Generic[T]):
    """This remembers a good token's review for a minute, and rate-limits bad tokens by address.

    A review is charged before it is made, so that a flood cannot fill the queue. It is refunded if
    the token was good, since many pods may share an address.
    """

    def __init__(self) -> None:
        self._reviews: dict[bytes, tuple[float, T]] = {}
        """For the digest of each good token, when its review expires, and that review."""
        self._paid_off_at: dict[str, float] = {}
        """For each address, when it will have its whole burst again."""

    def get(self, token: str, now: float) -> T | None:
        expires_at, review = self._reviews.get(_digest(token), (now, None))
        return review if now < expires_at else None

    def charge(self, address: str, now: float) -> bool:
        """Charge an address for one review. Return False if it has to wait."""
        paid_off_at = max(self._paid_off_at.get(address, now), now)
        if round((paid_off_at - now) * _FAILURES_PER_SECOND) >= _FAILURE_BURST:
            return False
        _put(self._paid_off_at, address, paid_off_at + 1 / _FAILURES_PER_SECOND)
        return True

    def accept(self, token: str, review: T, address: str, now: float) -> None:
        """Remember that a token was good, and refund its review."""
        _put(self._reviews, _digest(token), (now + _REVIEW_LASTS, review))
        if address in self._paid_off_at:
            self._paid_off_at[address] -= 1 / _FAILURES_PER_SECOND


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _put(entries: dict[K, T], key: K, value: T) -> None:
    """Add an entry, having first emptied a dictionary that is full."""
    if len(entries) >= _MAX_ENTRIES:
        entries.clear()
    entries[key] = value
