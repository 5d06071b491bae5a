import fcntl
from argparse import ArgumentParser, Namespace

from giveway._protocol.client import NoServer, ask
from giveway._protocol.home import find_home
from giveway._protocol.units import count_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "The next server takes up the running and the waiting jobs."


def main(arguments: Namespace) -> int:
    home = find_home()
    try:
        reply = ask(home, "shutdown")
    except NoServer:
        print("no server is running")
        return 0
    with home.lock.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # Granted once the server has exited.
    running, waiting = reply["running"], reply["live"] - reply["running"]
    left = f"; the next takes up {count_of(running, 'running job')} and {waiting} waiting"
    print(f"the server has stopped{left if reply['live'] else ''}")
    return 0
