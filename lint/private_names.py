"""No module of the package uses a `_name` that only another of its modules defines.

ruff's SLF001 would also forbid two classes of one module to share a field.
"""

import ast
import sys
from pathlib import Path

# These exist to hold the private names of asyncio and trio, which may happen to match ours.
FOREIGN = {"asyncio.py", "trio.py", "futures.py"}


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def is_own(node: ast.Attribute) -> bool:
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def defined_in(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            names.add(node.attr)
    return names


def used_in(tree: ast.AST) -> list[tuple[int, str]]:
    uses = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            uses.append((node.lineno, node.attr))
        elif isinstance(node, ast.ImportFrom) and node.level and node.module:
            uses += [(node.lineno, alias.name) for alias in node.names]
    return [(line, name) for line, name in uses if is_private(name)]


def main() -> int:
    trees = {path: ast.parse(path.read_text()) for path in Path("src").rglob("*.py")}
    definitions = {path: defined_in(tree) for path, tree in trees.items()}
    ours = set().union(*definitions.values())
    faults = [
        f"{path}:{line}: {name} is another module's: give it a name with no underscore"
        for path, tree in sorted(trees.items())
        if path.name not in FOREIGN
        for line, name in used_in(tree)
        if name in ours and name not in definitions[path]
    ]
    print(*faults, sep="\n", end="\n" if faults else "")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
