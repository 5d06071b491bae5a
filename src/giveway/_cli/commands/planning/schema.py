"""`giveway schema` prints the JSON Schema of a policy file."""

from argparse import ArgumentParser, Namespace
from importlib.resources import files

EXAMPLES = ["giveway schema > policy.schema.json"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Save it, and begin a policy with: # yaml-language-server: $schema=FILE"


def main(arguments: Namespace) -> int:
    print(files("giveway._policy").joinpath("policy.schema.json").read_text(), end="")
    return 0
