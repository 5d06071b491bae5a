"""Every command explains itself, and the examples that it gives are valid."""

import shlex

import pytest

from giveway._cli.commands import COMMANDS
from giveway._cli.main import main, parser_of


def words_after(command, example):
    """Return a command's own words in a shell line, which may have a pipe or a redirection."""
    _, found, rest = example.partition(f"giveway {command}")
    assert found, example
    return shlex.split(rest.partition(" > ")[0])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_with_examples_that_parse(command, capsys):
    assert main([command, "--help"]) == 0

    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        parser_of(command).parse_args(words_after(command, example))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_described(command):
    options = [action for action in parser_of(command)._actions if action.option_strings]

    assert [option.option_strings for option in options if not option.help] == []


def test_the_overview_lists_every_command(capsys):
    assert main(["--help"]) == 0

    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line.startswith("  ")] == list(COMMANDS)
