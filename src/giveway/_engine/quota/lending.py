"""This module works out which GPUs the lending limits keep from a team.

What is withheld is stated by model, and under ALL_MODELS in all. The amount in all includes those
by model, and is larger where a guarantee names no model.
"""

from collections.abc import Callable, Iterable, Iterator

from giveway._engine.base.team import Team
from giveway._model.resources import ALL_MODELS, UNLIMITED, Amounts, quota_total, sum_amounts


def withheld_part(unused: Amounts, lending_limit: Amounts, lent: Amounts) -> Amounts:
    """Return how much of an unused guarantee is above the lending limit, and so is not lent.

    A limit in all can be spent on any model, but for what is `lent` of the other models.
    """
    if ALL_MODELS not in lending_limit:
        withheld = {model: max(0, unused[model] - most) for model, most in lending_limit.items()}
        return {**withheld, ALL_MODELS: quota_total(withheld)}
    most = lending_limit[ALL_MODELS]
    withheld = {
        model: max(0, amount - max(0, most - quota_total(lent) + lent.get(model, 0)))
        for model, amount in unused.items()
    }
    return {**withheld, ALL_MODELS: max(0, unused.get(ALL_MODELS, quota_total(unused)) - most)}


def withheld_from(
    asker: Team, roots: Iterable[Team], used: Callable[[Team, str], int], free: Amounts
) -> Iterator[tuple[str, int]]:
    """Yield each model, or ALL_MODELS, with how much of it has to stay free for other teams."""

    def under(team: Team) -> Amounts:
        withheld = sum_amounts(map(under, team.children))
        if not team.rules.lending_limit or team in asker.ancestors:
            return withheld
        guarantee = team.guarantee_by_model | team.guarantee
        unused = {model: max(0, gpus - used(team, model)) for model, gpus in guarantee.items()}
        lent = {}
        for model in team.guarantee_by_model:
            unused[model] = min(unused[model], unused.get(ALL_MODELS, UNLIMITED))
            lent[model] = max(0, unused[model] - free.get(model, 0))
        for model, gpus in withheld_part(unused, team.rules.lending_limit, lent).items():
            withheld[model] = max(gpus, withheld.get(model, 0))
        in_all = withheld.pop(ALL_MODELS)
        return {**withheld, ALL_MODELS: max(in_all, quota_total(withheld))}

    withheld = sum_amounts(map(under, roots))
    of_any_model = withheld.pop(ALL_MODELS, 0) - quota_total(withheld)
    yield from withheld.items()
    if of_any_model > 0:
        # GPUs of another model cannot make up for withheld ones that are not free.
        set_aside = sum(min(gpus, max(0, free.get(model, 0))) for model, gpus in withheld.items())
        yield ALL_MODELS, of_any_model + set_aside
