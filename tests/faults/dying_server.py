"""This program serves, and is killed with SIGKILL at a seeded point of its own code, many times.

Arguments: the seed, the number of deaths, a file that lists them, and the command's own.
Each server is forked with its imports done, or a hundred starts would take minutes.
"""

import os
import random
import signal
import sys
import threading

from giveway import _service, _store
from giveway._drivers import local
from giveway._protocol import sockets
from giveway._store.ledger import writing
from tests.warm_parent import import_giveway

WATCHED = tuple(package.__path__[0] for package in (local, _service, _store))
# Building reports and cleaning text take most of the calls, and change nothing.
READ_ONLY_FILES = ("reports.py", "machine.py", "clock.py")
READ_ONLY_FUNCTION = writing._printable.__name__


class Countdown:
    """A Countdown kills this process after so many calls and returns, built-in ones included.

    At zero it waits for a line at which no server has died, or one hot loop would get them all.
    """

    def __init__(self, length, listing):
        self.left = length
        self.is_running = False
        self.listing = listing
        with open(listing) as file:
            self.tried = set(file.read().split())
        threading.setprofile(self.count)

    def start(self):
        self.is_running = True
        sys.setprofile(self.count)

    def count(self, frame, event, _):
        path = frame.f_code.co_filename
        if not (self.is_running and path.startswith(WATCHED)):
            return
        function = frame.f_code.co_qualname
        if not (path.endswith(READ_ONLY_FILES) or function.startswith(READ_ONLY_FUNCTION)):
            self.left -= 1
        if self.left > 0:
            return
        place = f"{os.path.basename(path)}:{frame.f_lineno}"
        if place not in self.tried:
            with open(self.listing, "a") as file:
                print(place, file=file)
            os.kill(os.getpid(), signal.SIGKILL)


def start_on_listening(countdown):
    listen = sockets.listen

    def start_and_listen(*where):
        countdown.start()
        return listen(*where)

    sockets.listen = start_and_listen


def main():
    seed, deaths, listing, *sys.argv[1:] = sys.argv[1:]
    command = import_giveway()
    chance = random.Random(seed)
    for _ in range(int(deaths)):
        length = chance.randrange(1, 4000)
        from_the_start = chance.random() < 0.15
        child = os.fork()
        if child == 0:
            countdown = Countdown(length, listing)
            start_on_listening(countdown)
            if from_the_start:
                countdown.start()
            os._exit(command())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    sys.exit(command())


if __name__ == "__main__":
    main()
