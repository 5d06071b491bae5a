from argparse import ArgumentParser, Namespace

from giveway._cli.options.values import add_job
from giveway._cli.printing.follower import Output, watch
from giveway._cli.printing.output import remark
from giveway._protocol.home import find_home


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")


def main(arguments: Namespace) -> int:
    home = find_home()
    output = Output(home, arguments.job, merged=True)
    for number, job in enumerate(watch(home, arguments.job, for_output=True)):
        if not number and not job["attempts"]:
            remark(f"job {job['id']} has not run: {job['reason']['text']}")
        output.copy(job["attempts"])
        if not arguments.follow:
            break
    return 0
