"""`giveway schema` prints the JSON Schema of a policy file."""

import json
from argparse import ArgumentParser, Namespace

from giveway._policy.json_schema import policy_json_schema

EXAMPLES = ["giveway schema > policy.schema.json"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Save it, and begin a policy with: # yaml-language-server: $schema=FILE"


def main(arguments: Namespace) -> int:
    print(json.dumps(policy_json_schema(), indent=2))
    return 0
