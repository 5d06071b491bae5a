"""The source keeps to the rules that ruff cannot check in packages whose names are private."""

import ast
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
MODULES = sorted(SOURCE.rglob("*.py"))
MOST_MODULES_IN_A_FOLDER = 20


def test_every_module_and_class_says_what_it_is():
    undocumented = [
        f"{path.relative_to(SOURCE)}:{getattr(node, 'lineno', 1)}"
        for path in MODULES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]

    assert MODULES
    assert undocumented == []


def test_no_folder_is_crowded():
    [(folder, count)] = Counter(path.parent for path in MODULES).most_common(1)

    assert count <= MOST_MODULES_IN_A_FOLDER, f"divide {folder} by concept"
