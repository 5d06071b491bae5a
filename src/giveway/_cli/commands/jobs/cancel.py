from argparse import ArgumentParser, Namespace

from giveway._cli.printing.output import remark, warn
from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import find_home


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="+", metavar="JOB", help="the jobs' ids")


def main(arguments: Namespace) -> int:
    exit_code = 0
    for job_id in arguments.jobs:
        try:
            reply = ask(find_home(), "cancel", job=job_id)
        except NoServer:
            raise
        except UserError as error:
            remark(str(error))
            exit_code = error.exit_code
            continue
        warn(reply["warnings"])
        state = reply["job"]["state"]
        news = {"cancelled": "is cancelled", "stopping": "is cancelled, and is stopping"}
        print(f"job {job_id} {news.get(state, f'had already ended ({state})')}")
    return exit_code
