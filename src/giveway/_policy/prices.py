"""What a GPU-hour costs."""

from typing import NamedTuple

from giveway._model.gpu_models import models_named
from giveway._policy.schema import Policy

ASSUMED_PRICE = 2.5
HOURS_IN_A_MONTH = 730


class Price(NamedTuple):
    amount: float
    assumed: bool


class Prices:
    def __init__(self, stated: dict[str, float], currency: str) -> None:
        self.stated, self.currency = stated, currency
        self._known: dict[str, Price] = {}

    @classmethod
    def of_policy(cls, policy: Policy) -> "Prices":
        return cls(policy.prices, policy.currency)

    def of(self, model: str) -> Price:
        """By the longest name that fits it, else the default."""
        if model not in self._known:
            names = [name for name in self.stated if models_named([name], [model])]
            amount = self.stated.get(max(names, key=len, default="default"))
            self._known[model] = Price(ASSUMED_PRICE if amount is None else amount, amount is None)
        return self._known[model]
