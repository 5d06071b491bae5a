"""This module follows the fleet's size and the teams' guarantees, until the ledger has them."""

from giveway._engine import Engine
from giveway._model.resources import ALL_MODELS, quota_total
from giveway._policy.schema import Policy
from giveway._store.ledger.rows import Batch, FleetSpan, Guarantees
from giveway._store.ledger.tables import QUARTER


def guarantees_of(policy: Policy) -> dict[str, int]:
    """Return the thousandths of a GPU of each team that is guaranteed any, over all models."""
    totals = {team: quota_total(policy.guarantee(team)) for team in policy.teams}
    return {team: gpus for team, gpus in totals.items() if gpus}


class FleetMeter:
    """While nothing changes, a FleetMeter asks for only one write in each quarter of an hour."""

    def __init__(self, engine: Engine, began: float) -> None:
        self._engine = engine
        self._counted_until = began
        self._gpus: int | None = None
        """The fleet's size at that time, once there has been a write."""
        self._policy: Policy | None = None
        """The policy whose guarantees the ledger has."""
        self._in_last_batch: tuple[int, Policy] = 0, engine.policy

    def add_to(self, batch: Batch, now: float) -> bool:
        """Say whether that makes the batch worth writing, even if it has nothing else."""
        gpus = self._engine.capacity.get(ALL_MODELS, 0)
        policy = self._engine.policy
        self._in_last_batch = gpus, policy
        size_so_far = gpus if self._gpus is None else self._gpus
        batch.fleet = FleetSpan(self._counted_until, now, size_so_far)
        if policy is not self._policy:
            batch.guarantees = Guarantees(now, guarantees_of(policy))
        is_new_quarter = now // QUARTER != self._counted_until // QUARTER
        return is_new_quarter or gpus != self._gpus or batch.guarantees is not None

    def note_written(self, batch: Batch) -> None:
        gpus, policy = self._in_last_batch
        if batch.fleet:
            self._counted_until = batch.fleet.until
            self._gpus = gpus
        if batch.guarantees:
            self._policy = policy
