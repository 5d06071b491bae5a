import contextlib
import logging
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from giveway.cli.arguments import whole_number
from giveway.local.server import Options, serve
from giveway.local.tenancy import AlreadyServing
from giveway.protocol.client import NoServer, ask
from giveway.protocol.errors import UserError
from giveway.protocol.home import Home, find_home
from giveway.protocol.run_files import read_whole

_virtual_gpus = whole_number(1, 1024)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Run by root, it serves every user of the machine; otherwise, you alone."
    add = parser.add_argument
    add("--virtual-gpus", type=_virtual_gpus, metavar="N", help="pretend to have N GPUs")
    add("--policy", type=Path, metavar="FILE", help="default: policy.yaml in the state folder")


def main(arguments: Namespace) -> int:
    shared = os.geteuid() == 0
    home = find_home(to_share=shared)
    policy = arguments.policy and arguments.policy.absolute()
    options = Options(arguments.virtual_gpus, policy, shared, automatic=False)
    _set_up_logging()
    serve(home, options, before=lambda: _replace_automatic_server(home))
    return 0


def serve_automatically() -> None:
    """What `giveway run` starts: a server with the options that `giveway serve` last had."""
    home = find_home()
    try:
        _set_up_logging()
        serve(home, _last_options(home), after=lambda: _log_to_file(home))
    except AlreadyServing:
        pass
    except UserError as error:
        sys.exit(str(error))


def _last_options(home: Home) -> Options:
    last = {}
    with contextlib.suppress(OSError):
        last = read_whole(str(home.options)) or {}
    virtual, policy = last.get("virtual_gpus"), last.get("policy")
    if stated := os.environ.get("GIVEWAY_VIRTUAL_GPUS"):
        try:
            virtual = _virtual_gpus(stated)
        except ArgumentTypeError as error:
            raise UserError(f"GIVEWAY_VIRTUAL_GPUS: {error}.") from None
    return Options(
        virtual if isinstance(virtual, int) else None,
        Path(policy) if isinstance(policy, str) else None,
        home.is_shared,
        automatic=True,
    )


def _replace_automatic_server(home: Home) -> None:
    with contextlib.suppress(NoServer):
        if not ask(home, "hello")["automatic"]:
            raise AlreadyServing(home)
        ask(home, "shutdown")


def _set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("giveway").setLevel(logging.INFO)


def _log_to_file(home: Home) -> None:
    with home.log.open("ab") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
