from argparse import ArgumentParser, Namespace

from giveway._cli.options.history import add_history, history_of, nodes_of
from giveway._cli.printing.output import plain, remark
from giveway._sources.files.notation import DateOrder
from giveway.whatif._quotas.reading import draft_from, draft_from_history


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "The policy goes to standard output, and lists what did not carry over."
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="saved queues, sacctmgr's listings, or else one history; - for standard input",
    )
    add_history(parser)


def main(arguments: Namespace) -> int:
    files = arguments.files
    if files and not (arguments.ledger or arguments.prometheus):
        dates = arguments.dates and DateOrder(arguments.dates)
        draft = draft_from(files, nodes_of(arguments), dates, arguments.window)
    else:
        draft = draft_from_history(
            history_of(next(iter(files), None), arguments), nodes_of(arguments)
        )
    print(draft.text(), end="")
    for said in draft.not_carried():
        remark(f"not carried over: {plain(said)}")
    return 0
