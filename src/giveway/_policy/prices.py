"""This module says what a GPU-hour costs."""

from typing import NamedTuple

from giveway._model.gpu_models import models_named
from giveway._policy.schema import Policy

ASSUMED_PRICE = 2.5
HOURS_IN_A_MONTH = 730


class Price(NamedTuple):
    """This is the price of one GPU-hour."""

    amount: float
    assumed: bool
    """Whether nobody stated it, so that ASSUMED_PRICE was used."""


class Prices:
    """This looks up GPU models in the prices that a policy or an option states."""

    def __init__(self, stated: dict[str, float], currency: str) -> None:
        self.stated = stated
        self.currency = currency
        self._cache: dict[str, Price] = {}

    @classmethod
    def of_policy(cls, policy: Policy) -> "Prices":
        return cls(policy.prices, policy.currency)

    def of(self, model: str) -> Price:
        """Return the price under the longest name that matches a model, or else the default."""
        if model not in self._cache:
            self._cache[model] = self._look_up(model)
        return self._cache[model]

    def _look_up(self, model: str) -> Price:
        matching = [name for name in self.stated if models_named([name], [model])]
        name = max(matching, key=len, default="default")
        if name in self.stated:
            return Price(self.stated[name], assumed=False)
        return Price(ASSUMED_PRICE, assumed=True)
