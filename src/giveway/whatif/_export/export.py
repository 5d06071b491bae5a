"""This module puts together all that an export holds."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from giveway._policy.schema import Policy
from giveway._slurm.notice import HARMLESS_NOTICE
from giveway.whatif._export import accounting
from giveway.whatif._export.accounting import GPU, Account, Qos, Settings
from giveway.whatif._export.differences import Difference, Differences, list_keys_with_no_setting
from giveway.whatif._export.names import check_names
from giveway.whatif._export.reservations import Reservation, reservations_of
from giveway.whatif._export.slurm_conf import slurm_conf_of

_UNNAMED_TEAM = ""
_TYPED_GPU = re.compile(f"{GPU}:[^=]+")


class Export(NamedTuple):
    """An Export has the Slurm settings that come nearest to a policy, and how they differ."""

    qos: list[Qos]
    qos_open_to_all: list[str]
    """The QOS that accounts outside the policy may use too."""
    accounts: list[Account]
    default_user_limits: Settings
    user_limits: dict[str, Settings]
    reservations: list[Reservation]
    slurm_conf: Settings
    differences: list[Difference]
    cautions: list[str]
    """What the settings do to a site, beside what the policy asks for."""

    def as_json(self) -> dict[str, Any]:
        lists = ("qos", "accounts", "reservations", "differences")
        return self._asdict() | {
            key: [each._asdict() for each in getattr(self, key)] for key in lists
        }


def export_policy(policy: Policy, now: float, gpus_per_node: int | None = None) -> Export:
    """Return a policy's export. Raises UserError for a name that Slurm would misread."""
    policy = _with_every_named_team(policy)
    check_names(policy)
    differences = Differences()
    list_keys_with_no_setting(policy, differences)
    qos = accounting.qos_of(policy, differences)
    accounts = accounting.accounts_of(policy, differences)
    default_user_limits, user_limits = accounting.user_limits_of(policy, differences)
    reservations = reservations_of(policy, now, gpus_per_node, differences)

    amounts = [account.limits for account in accounts]
    amounts += (each.get("GrpTRES", "") for each in (default_user_limits, *user_limits.values()))
    amounts += (reservation.settings.get("TRES", "") for reservation in reservations)
    tracked = sorted({GPU, *_TYPED_GPU.findall(",".join(amounts))})
    return Export(
        qos=qos,
        qos_open_to_all=accounting.qos_open_to(policy, _UNNAMED_TEAM),
        accounts=accounts,
        default_user_limits=default_user_limits,
        user_limits=user_limits,
        reservations=reservations,
        slurm_conf=slurm_conf_of(policy, tracked, differences),
        differences=differences.listed(),
        cautions=_cautions(policy, accounts, reservations),
    )


def _with_every_named_team(policy: Policy) -> Policy:
    """A tier or a reservation may name a team that is not in `teams`. It needs an account too."""
    named = [team for tier in policy.tiers for team in tier.teams or ()]
    named += filter(None, (entry.team for entry in policy.reservations.values()))
    return replace(policy, teams=policy.teams | {name: policy.team(name) for name in named})


def _cautions(
    policy: Policy, accounts: list[Account], reservations: list[Reservation]
) -> list[str]:
    cautions = [
        "With AccountingStorageEnforce, Slurm refuses the jobs of anyone who is in no account. "
        "The script ends by naming such users. Add them before you change slurm.conf.",
        "A QOS or an account that exists under a tier's or a team's name gets the settings below. "
        "All clusters of one slurmdbd share their QOS.",
        "A team's account loses the right to each tier that the policy denies it, and keeps its "
        "other QOS. The script ends by naming who lost what.",
        "Accounts outside the policy keep their default QOS, and gain the tiers that are open to "
        "all. A job in a QOS that is no tier, such as normal, is preempted by no tier, and waits "
        "behind them all unless that QOS has a priority of its own.",
    ]
    if policy.preemption.enabled:
        cautions.append(
            "Jobs of the teams' accounts can be preempted from then on. One that cannot be "
            "requeued is cancelled, and any other waits two minutes or more to start again."
        )
    if policy.preemption.enabled and policy.preemption.grace:
        cautions.append(
            "Notice is SIGTERM to a job's steps, unless the job has a --signal. Before Slurm "
            "24.05, a job that exits within its grace is NOT requeued, so a plain script with srun "
            f"fails for good. Have users add the line #SBATCH {HARMLESS_NOTICE}, or set "
            "preemption.grace to 0. Jobs of giveway run, and those that save with "
            "giveway.checkpoint, come back."
        )
    parents = {account.parent for account in accounts}
    if empty := [a.name for a in accounts if not (a.users or a.groups or a.name in parents)]:
        cautions.append(
            f"The policy names no members of {', '.join(empty)}. "
            "Add them with: sacctmgr add user NAME account=TEAM"
        )
    users = [*policy.users, *(user for account in accounts for user in account.users)]
    if with_capitals := sorted({user for user in users if user != user.lower()}):
        cautions.append(
            f"Slurm lowers the case of {', '.join(with_capitals)}, and then finds no such user, "
            "unless slurmdbd.conf has Parameters=PreserveCaseUser."
        )
    if reservations:
        cautions.append(
            "Slurm stops no running job for a reservation, and starts none whose time limit "
            "overlaps one, even if it can save. A job with no time limit overlaps them all."
        )
    return cautions
