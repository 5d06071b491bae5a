"""This module says why Slurm has refused a job, where Slurm's own words do not."""

import contextlib
import re
from collections.abc import Iterator

from giveway._backends.slurm.finding import BLANK_JOB, Finder
from giveway._slurm import reasons
from giveway._slurm.commands import SlurmError


@contextlib.contextmanager
def explained(finder: Finder) -> Iterator[None]:
    """Add the cause to a refusal that comes from the cluster's accounts or QOS."""
    try:
        yield
    except SlurmError as error:
        cause = None
        with contextlib.suppress(SlurmError):  # The refusal matters more than its cause.
            cause = _cause_of(error.said, finder)
        if not cause:
            raise
        raise type(error)(f"{error} {cause}", error.exit_code, said=error.said) from None


def _cause_of(said: str, finder: Finder) -> str | None:
    if re.search("Invalid (account|qos)", said):
        return _rights_of_user(finder)
    if "QOSMaxWallDurationPerJobLimit" in said:
        limits = finder.cluster.accounting_rows("qos", "format=name,maxwall")
        listed = ", ".join(f"{name} {limit}" for name, limit in limits if limit)
        return f"Its time limit is longer than its tier allows. The longest are: {listed}."
    for word in said.split():
        if limit := reasons.reason_of_limit(BLANK_JOB._replace(user=finder.user), word):
            return f"That is, {limit['text']}."
    return None


def _rights_of_user(finder: Finder) -> str:
    whose = (f"cluster={finder.config.cluster_name}", f"users={finder.user}")
    rows = finder.cluster.accounting_rows("associations", *whose, "format=account,partition,qos")
    if not rows:
        return (
            "You are in no account on this cluster. Slurm's admin can add you, with: "
            f"sacctmgr add user {finder.user} account=TEAM"
        )
    rights = (
        f"--team {account} with --tier {qos.replace(',', ' or ')}"
        + (f", in partition {partition}" if partition else "")
        for account, partition, qos in rows
    )
    return f"You may use {'; '.join(rights)}. A partition may allow fewer of those."
