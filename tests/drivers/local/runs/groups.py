"""A test that kills a server and its supervisors leaves their control groups behind."""

import contextlib
import os
import signal

from giveway._drivers.local.runs import cgroups
from tests.support import eventually


def remove_group(group):
    """Remove a group and those just below it, and end the jobs that are still in them."""

    def is_removed():
        with contextlib.suppress(OSError):
            for each in groups_in(group):
                for pid in (each / "cgroup.procs").read_text().split():
                    os.kill(int(pid), signal.SIGKILL)
            for each in (*groups_in(group), group):
                each.rmdir()
        return not group.exists()

    eventually(is_removed, f"{group} to be empty")


def remove_groups_of(home):
    """Remove what a server with no delegated group has made, if anything."""
    with contextlib.suppress(cgroups._Unavailable):
        remove_group(cgroups._hierarchy() / cgroups.own_group_name(home))


def groups_in(group):
    return [path for path in group.iterdir() if path.is_dir()]
