"""`giveway why` explains a job's state, and lists the decisions that led to it."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster, backend_of
from giveway._cli.options.values import add_job_or_pod, add_json
from giveway._cli.printing.job import print_story
from giveway._cli.printing.output import print_json

EXAMPLES = ["giveway why 7", "giveway why --kubernetes research/train-0"]


def add_arguments(parser: ArgumentParser) -> None:
    add_job_or_pod(parser)
    add_json(parser)
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    story = backend_of(arguments).why(arguments.job)
    if arguments.json:
        print_json(story)
    else:
        print_story(story)
    return 0
