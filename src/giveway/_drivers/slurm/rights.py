"""This module asks the controller what this user may see and do."""

import os
import pwd
import re
from typing import NamedTuple

from giveway._protocol.errors import NOT_ALLOWED
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import RefusedError, SlurmError
from giveway._slurm.config import Config

_NEEDED_TO_SEE = frozenset(["jobs", "nodes", "partitions"])
_IN_A_STATUS = frozenset(["jobs", "nodes", "usage", "accounts", "users"])


class Rights(NamedTuple):
    """These are one user's rights on one cluster."""

    config: Config
    user: str
    is_operator: bool
    """Whether it may change, signal, requeue and cancel anyone's job."""
    may_notify: bool
    """Slurm lets only root and SlurmUser write to the output of another user's job."""

    def require_sight(self) -> None:
        """Slurm hides others' jobs without a word, so they would all seem to have ended."""
        hidden = self.config.words("PrivateData") & _NEEDED_TO_SEE
        if hidden and not self.is_operator:
            raise self._refusal(f"PrivateData hides {' and '.join(sorted(hidden))} from")

    def require_operator(self) -> None:
        if not self.is_operator:
            raise self._refusal(
                "Slurm does not let other users' jobs be changed by",
                " Or add --shadow, which changes nothing.",
            )

    def _refusal(self, cause: str, more_advice: str = "") -> RefusedError:
        advice = "With no slurmdbd there are no Operators, so run this as SlurmUser."
        if self.config.has_accounting:
            advice = (
                f"Make it an Operator: sacctmgr modify user {self.user} set AdminLevel=Operator"
            )
            advice += "." if more_advice else ""
        return RefusedError(f"{cause} user {self.user}. {advice}{more_advice}", NOT_ALLOWED)


def why_status_is_private(cluster: Cluster, config: Config) -> str | None:
    """Return why not every user may read what the server publishes, or None if all may."""
    hidden = config.words("PrivateData")
    if config.has_accounting:
        try:
            hidden |= cluster.config_of_slurmdbd().words("PrivateData")
        except SlurmError as error:
            return f"slurmdbd's PrivateData is unknown until the server's next start: {error}"
    hidden &= _IN_A_STATUS
    return f"PrivateData hides {' and '.join(sorted(hidden))}." if hidden else None


def read_rights(cluster: Cluster) -> Rights:
    """Raises SlurmError."""
    config = cluster.config()
    uid = os.geteuid()
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    if uid == 0 or config.get("SlurmUser").endswith(f"({uid})"):
        return Rights(config, user, is_operator=True, may_notify=True)
    shown = ""
    if config.has_accounting:
        # The controller enforces the level, and knows it even while slurmdbd is down.
        words = ["scontrol", "show", "assoc_mgr", "flags=users", f"users={user}"]
        shown = cluster.commands.run(*words)
    level = re.search(rf"^UserName=\S*\({uid}\) .* AdminLevel=(Operator|Admin)", shown, re.M)
    return Rights(config, user, is_operator=bool(level), may_notify=False)
