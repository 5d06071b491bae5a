"""This module identifies the machine's users, and says what each may do."""

import contextlib
import grp
import os
import pwd
from typing import NamedTuple

from giveway._policy.admission import teams_of
from giveway._policy.schema import Policy, Team
from giveway._protocol.errors import NOT_ALLOWED, UserError, suggest
from giveway._store.records import JobRecord


class User(NamedTuple):
    """A User is the Unix account behind a request or a process."""

    uid: int
    gid: int
    name: str

    @classmethod
    def look_up(cls, uid: int, gid: int) -> "User":
        """Find a user in the password database. `gid` is used only for one who is not there."""
        try:
            account = pwd.getpwuid(uid)
        except KeyError:
            return cls(uid, gid, str(uid))
        return cls(uid, account.pw_gid, account.pw_name)

    @property
    def is_admin(self) -> bool:
        """Whether this is the user who runs the server."""
        return self.uid == os.geteuid()

    def group_ids(self) -> list[int]:
        return os.getgrouplist(self.name, self.gid)

    def teams(self, policy: Policy) -> list[str]:
        """Return the user's teams. The first is their default."""
        # A directory service can be slow, so it is asked only if the policy names a group.
        uses_groups = any(team.groups for team in policy.teams.values())
        return teams_of(policy, self.name, self._group_names() if uses_groups else [])

    def _group_names(self) -> list[str]:
        names = []
        for gid in self.group_ids():
            with contextlib.suppress(KeyError):
                names.append(grp.getgrgid(gid).gr_name)
        return names

    def choose_team(self, policy: Policy, requested: str | None) -> tuple[str, list[str]]:
        """Return the team for a new job, and any warning about it."""
        own = self.teams(policy)
        if requested is None:
            return own[0], []
        if requested in own:
            return requested, []
        if not self.is_admin:
            raise UserError(
                f"you are not in team '{requested}'. Your teams: {', '.join(own)}. "
                f"An administrator can add you to teams.{requested}.users in the policy.",
                NOT_ALLOWED,
            )
        if policy.teams and requested not in policy.teams:
            warning = f"team '{requested}' is not in the policy, so it has no guarantee."
            return requested, [f"{warning} {suggest(requested, policy.teams)}"]
        return requested, []

    def owns(self, record: JobRecord) -> bool:
        """Return whether the user has an owner's rights over a job. The admin always has."""
        return self.is_admin or record.uid == self.uid

    def must_own(self, record: JobRecord, action: str) -> None:
        if not self.owns(record):
            owner = record.spec.user
            message = f"job {record.id} belongs to {owner}. Only they or root may {action}."
            raise UserError(message, NOT_ALLOWED)

    def is_admin_of(self, policy: Policy, team: str) -> bool:
        teams = map(policy.team, policy.ancestors(team))
        return self.is_admin or self._is_admin_in(policy) or any(map(self._is_admin_in, teams))

    def must_manage(self, policy: Policy, record: JobRecord, action: str) -> None:
        """Raise UserError unless the user owns the job, or is an admin of its team."""
        if not (self.owns(record) or self.is_admin_of(policy, record.spec.team)):
            owner = record.spec.user
            message = (
                f"job {record.id} belongs to {owner}. Only they, root or an admin may {action}."
            )
            raise UserError(message, NOT_ALLOWED)

    def manages_gpus(self, policy: Policy) -> bool:
        return self.is_admin or self._is_admin_in(policy)

    def must_manage_gpus(self, policy: Policy, action: str) -> None:
        if not self.manages_gpus(policy):
            raise UserError(f"only root and the policy's admins may {action}.", NOT_ALLOWED)

    def _is_admin_in(self, scope: Policy | Team) -> bool:
        groups = set(scope.admin_groups)
        return self.name in scope.admins or bool(
            groups and groups.intersection(self._group_names())
        )

    def must_be_admin(self, action: str) -> None:
        if not self.is_admin:
            raise UserError(f"only root may {action} on a shared machine.", NOT_ALLOWED)
