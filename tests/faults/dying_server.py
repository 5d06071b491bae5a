"""Serves, and is killed with SIGKILL at a seeded point of its own code, again and again.

Arguments: the seed, the number of deaths, a file that lists them, and the command's own.
Each server is forked with its imports done, or a hundred starts would take minutes.
"""

import os
import random
import signal
import sys
import threading

import giveway._cli.commands.admin.serve
import giveway._drivers.local.server
import giveway._web.dashboard
from giveway._cli.main import main
from giveway._protocol import sockets

seed, deaths, listing, *sys.argv[1:] = sys.argv[1:]
WATCHED = tuple(
    os.path.join(giveway.__path__[0], folder) for folder in ("_local", "_service", "_store")
)


class Fuse:
    """It burns by one at each call and return, those of built-in functions too.

    Burnt down, it waits for a line at which no server has died, or one hot loop would get them all.
    """

    def __init__(self, length):
        self.left, self.is_lit = length, False
        with open(listing) as file:
            self.tried = set(file.read().split())
        threading.setprofile(self.burn)

    def light(self):
        self.is_lit = True
        sys.setprofile(self.burn)

    def burn(self, frame, event, _):
        if self.is_lit and (path := frame.f_code.co_filename).startswith(WATCHED):
            # Building reports and cleaning text take most of the calls, and change nothing.
            self.left -= not (
                path.endswith(("reports.py", "machine.py", "clock.py"))
                or frame.f_code.co_qualname.startswith("_storable")
            )
            place = f"{os.path.basename(path)}:{frame.f_lineno}"
            if self.left <= 0 and place not in self.tried:
                with open(listing, "a") as file:
                    print(place, file=file)
                os.kill(os.getpid(), signal.SIGKILL)


def serve_until(fuse, from_the_start):
    listen = sockets.listen
    sockets.listen = lambda *where: fuse.light() or listen(*where)
    if from_the_start:
        fuse.light()
    os._exit(main())


chance = random.Random(seed)
for _ in range(int(deaths)):
    length, from_the_start = chance.randrange(1, 4000), chance.random() < 0.15
    if not (child := os.fork()):
        serve_until(Fuse(length), from_the_start)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
sys.exit(main())
