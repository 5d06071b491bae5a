"""This module writes a search's changes into a copy of the user's policy file."""

import io
import re
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import Comment, CommentedMap, Format
from ruamel.yaml.error import YAMLError

from giveway._policy.document import normalise_key
from giveway._policy.load import parse_policy, with_plain_spaces
from giveway._protocol.errors import UserError
from giveway.whatif._tuning.changes import Change, Edit, edits_of, with_changes

_LINE_WIDTH = 100
_NEVER_WRAP = 1 << 20
_PREAMBLE = re.compile(r"(?:(?:---)?[ \t]*+(?:#.*)?\n)*+")
"""The library drops the comments before `---`, and those of a file that has nothing else."""


class PolicyFile:
    """A PolicyFile is the policy that a search starts from, with the text that it was read from."""

    def __init__(self, text: str, source: str) -> None:
        self.policy = parse_policy(text, source)
        self._text = text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n")
        self._source = source

    def check_can_change(self, changes: Iterable[Change]) -> None:
        """Raise UserError now, if writing the file would after the search."""
        self.text_with(list({change.setting: change for change in changes}.values()), [])

    def text_with(self, changes: Sequence[Change], comments: Iterable[str]) -> str:
        """Return the file with the changes made, under a comment. All else in it is kept."""
        try:
            text = _comment(comments) + _edited(self._text, edits_of(changes))
            is_right = parse_policy(text) == with_changes(self.policy, changes)
        except (YAMLError, UserError):
            is_right = False
        if not is_right:
            raise UserError(
                f"{self._source}: --tune cannot change this file and keep the meaning of the rest. "
                "Write it as one plain YAML document, without merges or tags."
            )
        return text


def _comment(paragraphs: Iterable[str]) -> str:
    lines = []
    for paragraph in paragraphs:
        printable = "".join(each if each.isprintable() else "?" for each in paragraph)
        indent = " " * (len(printable) - len(printable.lstrip(" -")))
        width = _LINE_WIDTH - len("# ")
        wrapper = textwrap.TextWrapper(width, subsequent_indent=indent, break_on_hyphens=False)
        lines += wrapper.wrap(printable) or [""]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines) + "\n"


def _edited(text: str, edits: Sequence[Edit]) -> str:
    if text and not text.endswith("\n"):
        text += "\n"
    body = _PREAMBLE.sub("", text, count=1)
    if not edits:
        # A server takes a file with nothing in it for one that is still being written.
        return text if body else f"{text}{{}}\n"

    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = _NEVER_WRAP
    yaml.indent(mapping=2, sequence=4, offset=2)
    with warnings.catch_warnings(action="ignore"):
        documents = [each for each in yaml.load_all(with_plain_spaces(body)) if each is not None]
    document = documents[0] if documents else CommentedMap()
    if not document:
        document.fa.set_block_style()
    for edit in edits:
        _make_edit(document, edit)
    output = io.StringIO()
    yaml.dump(document, output)
    return text.removesuffix(body) + output.getvalue()


def _make_edit(document: CommentedMap, edit: Edit) -> None:
    mapping = document
    for depth, name in enumerate(edit.path[:-1]):
        is_team = depth == 1
        key = _team_as_written(mapping, name) if is_team else _key_as_written(mapping, name)
        section = mapping.get(key)
        if section is None:
            section = CommentedMap()
            if is_team:
                section.fa.set_flow_style()
        elif section.anchor.value:
            # An alias elsewhere may stand for this section, and must keep its meaning.
            section = _own_copy(section)
        mapping[key] = section
        mapping = section
    key = _key_as_written(mapping, edit.path[-1])
    if key in mapping:
        # The library would give the new value the old one's quotes and anchor.
        mapping[key] = None
    mapping[key] = edit.after


def _own_copy(section: CommentedMap) -> CommentedMap:
    own = CommentedMap(section.items())
    for kept in (Comment.attrib, Format.attrib):
        if hasattr(section, kept):
            setattr(own, kept, getattr(section, kept))
    return own


def _key_as_written(mapping: CommentedMap, name: str) -> Any:
    return next((key for key in mapping if normalise_key(str(key)) == name), name)


def _team_as_written(teams: CommentedMap, name: str) -> Any:
    """A team such as 007 is a number to YAML."""
    number = int(name) if name.isdecimal() else None
    return next((key for key in teams if str(key).strip() == name or key == number), name)
