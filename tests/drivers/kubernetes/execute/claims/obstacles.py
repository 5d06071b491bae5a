"""This module holds up a pod's bind at a chosen write, by means of the proxy."""

import re
import threading
from collections import Counter, defaultdict

from tests.support import eventually

_WRITE = re.compile(
    r"/resourceclaims/(?P<claim>[^/?-]+)[^/?]*(?P<status>/status)?\?"
    r"|/pods/(?P<pod>[^/?]+)/binding\?(?!dryRun)"
    r"|(?P<creation>/resourceclaims\?)"
)


class Obstacles:
    """This sorts the writes to claims, and the binds, by the pod that they are for.

    A pod's name must have no dash, and a named claim's must start with that of its pod. The path by
    which a claim is made has no name, so that write counts as one for the pod `made`.
    """

    def __init__(self, proxy):
        self.passed = defaultdict(list)
        self.blocked = Counter()
        self.allowed = {}
        """For some pods, how many writes get through. Those after them are lost on the way."""
        self.before = {}
        """By a pod and a write, a function to call first, once. It may return a fault."""
        self._lock = threading.Lock()
        proxy.fault = self._fault

    def _fault(self, method, path):
        if method == "GET" or not (found := _WRITE.search(path)):
            return None
        name = found["claim"] or found["pod"] or "made"
        write = "bind" if found["pod"] else "status" if found["status"] else "finalizer"
        if not found["pod"] and method != "PATCH":
            write = "create" if method == "POST" else "delete"
        with self._lock:
            if len(self.passed[name]) >= self.allowed.get(name, float("inf")):
                self.blocked[name] += 1
                return "hang up"
            self.passed[name].append(write)
        return self.before.pop((name, write), lambda: None)()

    def hold(self, name, write):
        """Return two events: the write has come, and it may go on."""
        has_come, go_on = threading.Event(), threading.Event()

        def wait():
            has_come.set()
            go_on.wait(120)

        self.before[name, write] = wait
        return has_come, go_on

    def have_stopped(self, *names):
        eventually(
            lambda: all(self.blocked[name] for name in names),
            lambda: f"{names} to be stopped, after {dict(self.passed)}",
        )
