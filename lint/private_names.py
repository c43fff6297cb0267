"""Outside `_compat/`, a module uses no `_name` but its own, be it ours or another project's.

ruff's SLF001 would also forbid two classes of one module to share a field, and sees neither
`getattr` nor what a subclass takes from its base.
"""

import ast
import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path

Use = tuple[int, str]

# Their projects' manuals describe these, underscore and all.
DOCUMENTED = {
    *("_thread", "_exit", "_getframe", "_current_frames", "_is_gil_enabled"),
    *("_asdict", "_fields", "_replace"),  # Of named tuples.
    "_raw_socket",  # An abstract property of anyio's socket classes.
}
# The functions that take a name as a string, and in which place.
BY_NAME = {"getattr": 1, "hasattr": 1, "setattr": 1, "delattr": 1}
BY_NAME |= {"attrgetter": 0, "methodcaller": 0, "import_module": 0}


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__") and name not in {"_", *DOCUMENTED}


def is_own(node: ast.Attribute) -> bool:
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def definitions(tree: ast.AST) -> Iterator[Use]:
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.lineno, node.name
            case ast.Name(ctx=ast.Store()):
                yield node.lineno, node.id
            case ast.Attribute(ctx=ast.Store()) if is_own(node):
                yield node.lineno, node.attr


def lookups(tree: ast.AST) -> Iterator[Use]:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute():
                yield node.lineno, node.attr
            case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function)):
                match node.args[BY_NAME[function] :] if function in BY_NAME else []:
                    case [ast.Constant(str(path)), *_] if not path.startswith((".", "loopgroup")):
                        yield from ((node.lineno, name) for name in path.split("."))


def imports(tree: ast.AST, our_modules: set[str]) -> Iterator[Use]:
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names = [name for alias in node.names for name in alias.name.split(".")]
            case ast.ImportFrom(level=0, module=str(module)):
                names = [*module.split("."), *(alias.name for alias in node.names)]
            case ast.ImportFrom():
                names = [alias.name for alias in node.names if alias.name not in our_modules]
            case _:
                continue
        yield from ((node.lineno, name) for name in names)


def overrides(tree: ast.AST) -> Iterator[Use]:
    """The methods and fields of our classes that a base class from elsewhere has too."""
    origins = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            origins |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            origins |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    for node in ast.walk(tree):
        for base in node.bases if isinstance(node, ast.ClassDef) else ():
            first, dot, rest = ast.unparse(base).partition("[")[0].partition(".")
            if first in origins:
                theirs = members(pkgutil.resolve_name(origins[first] + dot + rest))
                yield from (use for use in definitions(node) if use[1] in theirs)


def members(base: object) -> set[str]:
    names = set(dir(base))
    for cls in getattr(base, "__mro__", ()):
        with contextlib.suppress(OSError, TypeError):  # It is written in C.
            names.update(name for _, name in definitions(ast.parse(inspect.getsource(cls))))
    return names


def faults_in(tree: ast.AST, our_modules: set[str]) -> list[Use]:
    own = {name for _, name in definitions(tree)}
    borrowed = [use for use in lookups(tree) if use[1] not in own]
    uses = {*borrowed, *imports(tree, our_modules), *overrides(tree)}
    return sorted(use for use in uses if is_private(use[1]))


def main(source: str = "src") -> int:
    paths = sorted(Path(source).rglob("*.py"))
    our_modules = {name for path in paths for name in (path.stem, path.parent.name)}
    faults = [
        f"{path}:{line}: {name} is not this module's: if it is ours, give it a name with no "
        "underscore; if it is another project's, use it in _compat/"
        for path in paths
        if path.parent.name != "_compat"
        for line, name in faults_in(ast.parse(path.read_text()), our_modules)
    ]
    print(*faults, sep="\n", end="\n" if faults else "")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
