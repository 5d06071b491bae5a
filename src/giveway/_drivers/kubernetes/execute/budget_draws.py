"""This module holds a job's pods to their disruption budgets, all of them together."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from giveway._drivers.kubernetes.sync.pod_info import PodInfo, disruptions_of
from giveway._kube.client.api import ApiError
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.policy import DISRUPTION_BUDGETS, PodDisruptionBudget


class BudgetDraws:
    """This counts what suspensions take from budgets, which learn of that only afterwards."""

    def __init__(self, informers: InformerCache) -> None:
        self._informers = informers
        self._drawn: Counter[str] = Counter()

    def refusal(self, pods: Sequence[PodInfo]) -> ApiError | None:
        """Return a refusal unless all can go, as the API server would evict only part of a gang."""
        for budget_id, count in disruptions_of(pods).items():
            budget = self._budget(budget_id)
            if budget is None or count + self._drawn[budget_id] > budget.allowed:
                return ApiError(429, f"disruption budget {budget_id} does not allow it")
        return None

    @contextlib.contextmanager
    def drawing(self, pods: Sequence[PodInfo]) -> Iterator[Callable[[], bool]]:
        """Count these pods as gone. What is yielded says whether their budgets have changed."""
        draws = +disruptions_of(pods)
        before = {budget_id: self._budget(budget_id) for budget_id in draws}
        self._drawn += draws
        try:
            yield lambda: all(self._budget(name) is not old for name, old in before.items())
        finally:
            self._drawn -= draws

    def _budget(self, budget_id: str) -> PodDisruptionBudget | None:
        namespace, _, name = budget_id.partition("/")
        return self._informers.get(DISRUPTION_BUDGETS, namespace, name)
