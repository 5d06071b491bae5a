"""`giveway quotas` drafts a policy from another scheduler's quotas, or from past jobs."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.history import add_history, date_order_of, history_of, nodes_of
from giveway._cli.printing.output import plain, remark
from giveway.whatif._quotas.reading import draft_from, draft_from_history

EXAMPLES = [
    "kubectl get clusterqueues -o yaml | giveway quotas - > policy.yaml",
    "giveway quotas jobs.csv --nodes nodes.csv",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "The policy goes to standard output, and lists what did not carry over."
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="saved queues, Slurm's saved settings, or one history of jobs; - for standard input",
    )
    add_history(parser)


def main(arguments: Namespace) -> int:
    files = arguments.files
    if files and not (arguments.ledger or arguments.prometheus):
        draft = draft_from(files, nodes_of(arguments), date_order_of(arguments), arguments.window)
    else:
        history = history_of(files[0] if files else None, arguments, with_use=False)
        draft = draft_from_history(history, nodes_of(arguments))
    print(draft.text(), end="")
    for omission in draft.not_carried():
        remark(f"not carried over: {plain(omission)}")
    return 0
