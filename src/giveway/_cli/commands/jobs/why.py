"""`giveway why` explains a job's state, and lists the decisions that led to it."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.values import add_job_or_pod, add_json
from giveway._cli.printing.job import print_story
from giveway._cli.printing.job_output import last_lines
from giveway._cli.printing.output import print_json, remark
from giveway._protocol.errors import UserError

EXAMPLES = ["giveway why 7", "giveway why --kubernetes research/train-0"]

_LINES_SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    add_job_or_pod(parser, "NAME or NAMESPACE/NAME of a Job, a sweep, a pod or another workload")
    add_json(parser)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments, reads_stored_jobs=True)
    story = backend.why(arguments.job)
    if arguments.json:
        print_json(story)
        return 0
    reason = story["reason"]
    has_failed = story["state"] == "failed" or (reason and reason["kind"] == "back-off")
    last_output = []
    # Only a job's owner is told its command, and only they may read its output.
    if has_failed and story.get("command") and story.get("attempts"):
        try:
            output = backend.open_output(story["id"], story["attempts"])
            last_output = last_lines(output, _LINES_SHOWN)
        except UserError as error:
            remark(f"its last lines are left out: {error}")
    print_story(story, last_output)
    return 0
