"""Who is asking, and what they may do."""

import contextlib
import grp
import os
import pwd
from typing import NamedTuple

from giveway._policy.admission import teams_of
from giveway._policy.schema import Policy
from giveway._protocol.errors import NOT_ALLOWED, UserError, suggest
from giveway._store.records import JobRecord


class Caller(NamedTuple):
    uid: int
    gid: int
    name: str

    @classmethod
    def of(cls, uid: int, gid: int) -> "Caller":
        """`gid` serves only for a user who is not in the password database."""
        try:
            account = pwd.getpwuid(uid)
        except KeyError:
            return cls(uid, gid, str(uid))
        return cls(uid, account.pw_gid, account.pw_name)

    @property
    def is_admin(self) -> bool:
        return self.uid == os.geteuid()

    def group_ids(self) -> list[int]:
        return os.getgrouplist(self.name, self.gid)

    def teams(self, policy: Policy) -> list[str]:
        groups = []
        for gid in self.group_ids() if any(t.groups for t in policy.teams.values()) else ():
            with contextlib.suppress(KeyError):
                groups.append(grp.getgrgid(gid).gr_name)
        return teams_of(policy, self.name, groups)

    def team(self, policy: Policy, asked: str | None) -> tuple[str, list[str]]:
        """The team for a new job, and any warning about it."""
        own = self.teams(policy)
        if asked is None or asked in own:
            return asked or own[0], []
        if not self.is_admin:
            raise UserError(
                f"you are not in team '{asked}'. Your teams: {', '.join(own)}. "
                f"An administrator can add you to teams.{asked}.users in the policy.",
                NOT_ALLOWED,
            )
        if policy.teams and asked not in policy.teams:
            mend = suggest(asked, policy.teams)
            return asked, [f"team '{asked}' is not in the policy, so it has no guarantee. {mend}"]
        return asked, []

    def owns(self, record: JobRecord) -> bool:
        return self.is_admin or record.uid == self.uid

    def must_own(self, record: JobRecord, doing: str) -> None:
        if not self.owns(record):
            owner = record.spec.user
            message = f"job {record.id} belongs to {owner}. Only they or root may {doing}."
            raise UserError(message, NOT_ALLOWED)

    def must_be_admin(self, doing: str) -> None:
        if not self.is_admin:
            raise UserError(f"only root may {doing} on a shared machine.", NOT_ALLOWED)
