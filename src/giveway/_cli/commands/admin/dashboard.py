"""`giveway dashboard` prints the link to the live dashboard."""

import getpass
import os
import shlex
from argparse import ArgumentParser, Namespace
from urllib.parse import urlsplit

from giveway._cli.options.backend import add_cluster, backend_of
from giveway._cli.printing.output import remark

EXAMPLES = ["giveway dashboard", "giveway dashboard --kubernetes"]


def add_arguments(parser: ArgumentParser) -> None:
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    link = backend_of(arguments).dashboard_link()
    print(link, flush=True)
    if tunnel := _tunnel_to(link, os.environ.get("SSH_CONNECTION", "")):
        remark(f"you are on ssh. To open this on your own computer, first run there: {tunnel}")
    return 0


def _tunnel_to(link: str, ssh_connection: str) -> str | None:
    """Return the command that forwards the link's port, if only this machine can reach that."""
    url = urlsplit(link)
    ends = ssh_connection.split()  # The client's address and port, and then the server's.
    if len(ends) != 4 or url.hostname not in ("127.0.0.1", "localhost", "::1"):
        return None
    host, ssh_port = ends[2:]
    options = ["-N", "-L", f"{url.port}:{url.netloc}", *(["-p", ssh_port] * (ssh_port != "22"))]
    return shlex.join(["ssh", *options, f"{getpass.getuser()}@{host}"])
