"""Reading a file of `_compat/` for the names that it expects its dependency to have.

A comment that starts "Since Python 3.N", "Before Python 3.N" or "Since anyio 4.N" limits the names
on its line to those versions. On a line of its own, it limits those of its whole function.
"""

import ast
import builtins
import contextlib
import importlib
import re
import sys
import types
from importlib.metadata import version
from pathlib import Path

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
PACKAGES = {"futures": "concurrent.futures"}


def dependency_of(path):
    """trio.py and trio_guest.py are both trio's."""
    name = path.stem.partition("_")[0]
    return importlib.import_module(PACKAGES.get(name, name))


def missing_names(path):
    """Those that are nowhere in the dependency's source, as `file:line: name`."""
    source = path.read_text()
    tree = ast.parse(source)
    known = words_of(dependency_of(path)) | python_names(tree)
    elsewhere = lines_for_other_versions(source, tree)
    uses = {*imported(tree), *spelled(tree), *read(tree), *supplied(tree)}
    return [
        f"{path.name}:{line}: {name}"
        for line, name in sorted(uses)
        if name not in known and line not in elsewhere and "loopgroup" not in name
    ]


def nodes(tree, kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_on(attribute, owner):
    return ast.unparse(attribute.value) == owner


# ---- What the file expects ----


def imported(tree):
    for node in nodes(tree, (ast.Import, ast.ImportFrom)):
        if not getattr(node, "level", 0):
            path = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)])
            yield from ((node.lineno, name) for name in path.split(".") if is_private(name))


def spelled(tree):
    """Any string that is a private name, and any name that is given to getattr() or a probe."""
    probes = {"getattr", "hasattr"}
    probes |= {
        function.name
        for function in nodes(tree, FUNCTIONS)
        if any(name.id in probes for name in nodes(function, ast.Name))
    }
    calls = [call for call in nodes(tree, ast.Call) if ast.unparse(call.func) in probes]
    probed = {argument for call in calls for argument in call.args[1:]}
    slots = [each for each in nodes(tree, ast.Assign) if "__slots__" in ast.unparse(each.targets)]
    ours = {node for each in slots for node in ast.walk(each)}
    for node in nodes(tree, ast.Constant):
        is_name = isinstance(node.value, str) and node.value.isidentifier() and node not in ours
        if is_name and (node in probed or is_private(node.value)):
            yield node.lineno, node.value


def members(tree):
    """What the file's classes define."""
    for cls in nodes(tree, ast.ClassDef):
        for statement in cls.body:
            if isinstance(statement, FUNCTIONS):
                yield statement.lineno, statement.name
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                stored = [n for n in nodes(statement, ast.Name) if isinstance(n.ctx, ast.Store)]
                yield from ((name.lineno, name.id) for name in stored)
    for node in nodes(tree, ast.Attribute):
        if isinstance(node.ctx, ast.Store) and (is_on(node, "self") or is_on(node, "cls")):
            yield node.lineno, node.attr


def read(tree):
    """Attributes, with no underscore too: a private object's fields are private."""
    ours = {name for _, name in members(tree)}
    for node in nodes(tree, ast.Attribute):
        is_from_subclass = is_on(node, "self") and not is_private(node.attr)
        if is_on(node, "super()") or not (node.attr in ours or is_from_subclass):
            yield node.lineno, node.attr


def supplied(tree):
    """A private member that the file never reads is there for the dependency to find."""
    loaded = {node.attr for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Load)}
    loaded |= {node.id for node in nodes(tree, ast.Name) if isinstance(node.ctx, ast.Load)}
    return [(line, name) for line, name in members(tree) if is_private(name) and name not in loaded]


def numbers(release):
    return tuple(map(int, re.findall(r"\d+", release)))


def lines_for_other_versions(source, tree):
    lines = set()
    for number, line in enumerate(source.splitlines(), 1):
        if found := re.search(r"# (Since|Before) (Python|anyio) (\d+(\.\d+)+)", line):
            installed = sys.version_info if found[2] == "Python" else numbers(version(found[2]))
            has_come = installed >= numbers(found[3])
            if has_come != (found[1] == "Since"):
                spans = [range(each.lineno, each.end_lineno + 1) for each in nodes(tree, FUNCTIONS)]
                around = [span for span in spans if number in span and line.lstrip()[0] == "#"]
                lines.update(min(around, key=len, default=[number]))
    return lines


# ---- What there is ----


def words_of(package):
    """The names in its code. Comments, which may outlive a name, do not count."""
    origin = Path(package.__file__)
    files = origin.parent.rglob("*.py") if hasattr(package, "__path__") else [origin]
    words = set()
    for file in files:
        if "_tests" not in file.parts:
            words |= {file.stem, file.parent.name}
            for node in ast.walk(ast.parse(file.read_bytes())):
                words.update(value for _, value in ast.iter_fields(node) if isinstance(value, str))
    return words


def python_names(tree):
    """The public attributes of built-in types and of what the file imports."""
    owners = [*vars(builtins).values(), *vars(types).values()]
    for node in nodes(tree, ast.Import):
        owners += [importlib.import_module(alias.name) for alias in node.names]
    for node in nodes(tree, ast.ImportFrom):
        if not node.level:
            with contextlib.suppress(ImportError, AttributeError):  # Importing the file will tell.
                module = importlib.import_module(node.module)
                owners += [getattr(module, alias.name) for alias in node.names]
    return {name for owner in owners for name in dir(owner) if not is_private(name)}
