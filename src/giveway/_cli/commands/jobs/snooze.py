import time
from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster, cluster_of, names_a_cluster
from giveway._cli.options.values import duration
from giveway._cli.printing.output import warn
from giveway._protocol.client import ask
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.home import find_home
from giveway._protocol.units import show_duration

_A_WORKING_DAY = 8 * 3600


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("job", metavar="JOB", help="its id; in a cluster, POD or NAMESPACE/POD")
    add(
        "time",
        nargs="?",
        type=duration,
        default=_A_WORKING_DAY,
        metavar="TIME",
        help="default: 8h; 0 ends it",
    )
    add_cluster(parser, namespace=False)


def main(arguments: Namespace) -> int:
    seconds, capped = arguments.time, ", or as long as the policy allows"
    if names_a_cluster(arguments):
        from giveway._backends import kubernetes

        pod = kubernetes.snooze(cluster_of(arguments)[0], arguments.job, time.time() + seconds)
        name = f"pod {pod}"
    else:
        reply = ask(find_home(), "snooze", job=arguments.job, seconds=seconds)
        warn(reply["warnings"])
        job, name = reply["job"], f"job {arguments.job}"
        if seconds and job["reason"]["kind"] == "reclaimed":
            raise UserError(f"{name} is being reclaimed, and it is too late to keep it.", 75)
        if seconds and job["idle"] and job["idle"]["stop_at"]:
            raise UserError(
                f"{name} has been snoozed for as long as the policy allows.", NOT_ALLOWED
            )
        if job["idle"] and job["idle"]["snoozed_until"]:
            seconds, capped = job["idle"]["snoozed_until"] - time.time(), ""
    print(
        f"{name} is kept while idle for {show_duration(seconds)}{capped}"
        if seconds
        else f"{name} is not snoozed"
    )
    return 0
