"""`giveway check` reads a policy file, and reports its errors and its likely mistakes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from giveway._cli.options.values import add_json, whole_number
from giveway._cli.printing.output import print_json
from giveway._model.resources import ALL_MODELS, WHOLE
from giveway._policy.accounts import describe_missing, missing_members
from giveway._policy.advice import overcommit_warnings, policy_warnings
from giveway._policy.load import load_policy, parse_policy
from giveway._protocol.units import count_of

EXAMPLES = ["giveway check policy.yaml", "giveway check policy.yaml --gpus 64"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("policy", type=Path, metavar="POLICY", help="the policy file")
    parser.add_argument(
        "--gpus",
        type=whole_number(0, 10**9),
        metavar="N",
        help="also check that the guarantees fit in N GPUs",
    )
    add_json(parser)


def main(arguments: Namespace) -> int:
    warnings: list[str] = []
    policy = load_policy(arguments.policy, warnings)
    warnings += policy_warnings(policy)
    for warning in describe_missing(missing_members(policy)):
        warnings.append(f"{warning} That is no fault if it is for another machine.")
    if policy == parse_policy(""):
        warnings.append("it sets nothing, so the defaults apply.")
    if arguments.gpus is not None:
        warnings += overcommit_warnings(policy, {ALL_MODELS: arguments.gpus * WHOLE})
    tiers = [tier.name for tier in policy.tiers]
    if arguments.json:
        print_json({"tiers": tiers, "teams": list(policy.teams), "warnings": warnings})
        return 0
    teams = count_of(len(policy.teams), "team")
    print(f"{arguments.policy} is valid: {teams}, and tiers {' > '.join(tiers)}.")
    for warning in warnings:
        print(f"Warning: {warning}")
    return 0
