"""This module checks that the machine can enforce limits, if the policy asks for that."""

import os
from collections.abc import Iterator

from giveway._drivers.local.doctor.check import Check, Outcome
from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.runs.cgroups import GAP_OPENING, Limits
from giveway._policy.schema import Policy
from giveway._protocol.client import Reply
from giveway._protocol.home import Home

_ADVICE = "Jobs run all the same. The manual's page 'Enforcing limits' says what each limit needs."


def check_limits(
    home: Home, machine: Machine, policy: Policy, status: Reply | None
) -> Iterator[Check]:
    """Repeat what a running server has found. Without one, try a group as a server would."""
    if status:
        # These warnings quote nothing but the paths of the kernel's files.
        gaps = [problem for problem in status["problems"] if problem.startswith(GAP_OPENING)]
    elif policy.enforce_limits and home.is_shared and os.geteuid() != 0:
        yield Check("limits", Outcome.SKIPPED, "without a server, only root can check them")
        return
    else:
        gaps = Limits(home, machine, lambda: policy.enforce_limits).problems()
    for gap in gaps:
        found = gap.removeprefix(GAP_OPENING).removesuffix(".")
        yield Check("limits", Outcome.WARNING, found, _ADVICE)
    if policy.enforce_limits and not gaps:
        has_gpus = machine.slots and not (status and status["server"]["virtual"])
        gpus = ", and can open only the GPUs that they are given" if has_gpus else ""
        yield Check("limits", Outcome.OK, f"jobs are held to --memory and --cpus{gpus}")
