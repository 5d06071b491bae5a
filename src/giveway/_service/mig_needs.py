"""This module lists the MIG slices that waiting jobs ask for, for the layout planner."""

from collections import Counter
from collections.abc import Callable

from giveway._engine import Engine, MigNeed
from giveway._model.resources import SharingMode, Task

_MAX_DISTINCT_NEEDS = 50


def waiting_needs(
    engine: Engine, restrict: Callable[[MigNeed, Task], MigNeed] = lambda need, task: need
) -> tuple[tuple[MigNeed, int], ...]:
    """Return the most wanted kinds of slice, each with how many are wanted.

    `restrict` adds which nodes could serve a task. Jobs that the policy keeps waiting are left
    out, as more slices would not help them.
    """
    needs: Counter[MigNeed] = Counter()
    for request, jobs in engine.unmet_requests().items():
        for task, copies in Counter(request.tasks).items():
            wanted = task.device_request
            if wanted and SharingMode.MIG in wanted.modes:
                need = restrict(MigNeed(wanted.profile, wanted.memory, request.models), task)
                needs[need] += jobs * copies * task.devices
    return tuple(needs.most_common(_MAX_DISTINCT_NEEDS))
