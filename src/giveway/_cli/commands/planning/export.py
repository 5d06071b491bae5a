"""`giveway export` prints the settings of another scheduler that come nearest to a policy."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from giveway._cli.options.values import add_json, whole_number
from giveway._cli.printing.output import plain, print_json, remark, warn
from giveway._policy.load import load_policy
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of
from giveway.whatif._export.export import export_policy
from giveway.whatif._export.script import script_of

EXAMPLES = [
    "giveway export slurm policy.yaml > apply.sh",
    "giveway export slurm policy.yaml --gpus-per-node 8 --json",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It changes nothing. Read the script that it prints, and then run that."
    parser.add_argument("scheduler", choices=["slurm"], help="whose settings to write")
    parser.add_argument("policy", type=Path, metavar="POLICY", help="the policy file")
    parser.add_argument(
        "--gpus-per-node",
        type=whole_number(1, 1024),
        metavar="N",
        help="reserve whole nodes of N GPUs for a number of GPUs, as Slurm before 23.11 needs",
    )
    add_json(parser)


def main(arguments: Namespace) -> int:
    warnings: list[str] = []
    policy = load_policy(arguments.policy, warnings)
    try:
        export = export_policy(policy, time.time(), arguments.gpus_per_node)
    except UserError as error:
        raise UserError(f"{arguments.policy}: {error}") from None
    for warning in warnings:
        warn(plain(warning))
    script = script_of(export, arguments.policy.name)
    if arguments.json:
        print_json(export.as_json() | {"script": script})
        return 0
    print(script, end="")
    keys = {key for difference in export.differences for key in difference.keys}
    if keys:
        remark(f"Slurm differs on {count_of(len(keys), 'key')}, listed at the top of the script.")
    return 0
