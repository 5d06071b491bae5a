"""This module tells what Slurm's commands print with `--json` or `--yaml` from their tables."""

import re

from giveway._sources.files.documents import is_json
from giveway._sources.files.text_file import TextFile

_LISTS = "(jobs|nodes|sinfo)"
# Slurm may tag every key, as in `!!str jobs:`.
_YAML_LIST = re.compile(rf"(?m)^(!!str )?{_LISTS}:( !!seq)?\s*(\[\]|^ *- )")
_JSON_LIST = re.compile(rf'"{_LISTS}": *\[')
_LINE_THAT_OPENS_JSON = re.compile(r'(?m)^\{\s*"')


def first_list(file: TextFile) -> str | None:
    """Return which of Slurm's lists a JSON or YAML file begins with: jobs, nodes or sinfo."""
    if match := _JSON_LIST.search(file.head):
        return match[1]
    match = _YAML_LIST.search(file.head)
    return match[2] if match else None


def is_slurm_document(file: TextFile) -> bool:
    if is_json(file) or _YAML_LIST.search(file.head):
        return True
    # A comment or a warning may stand above the JSON.
    return bool(_LINE_THAT_OPENS_JSON.search(file.head) and _JSON_LIST.search(file.head))
