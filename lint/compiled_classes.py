"""Two rules for the compiled classes, whose breach is a crash or a hang that tests rarely meet.

1. Each object field in a .pxd file names its owner. Without the GIL, reading such a field while
   another thread replaces it is a use after free.
2. Code under a C mutex calls only compiled functions and makes no container. Python code, or the
   collector, could run a signal handler or finalizer that wants the same mutex.
"""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

NUMBER = r"bint|flag|int|double|Py_ssize_t|(unsigned |long )?long|cython\.\w+"
OWNER = r"# (Set once|Holding |[\w' ]*thread only|Any thread: )"
FIELD = rf"    cdef (?:public |readonly )?({NUMBER}|\w+) (\w+(?:, \w+)*)(  #.*)?"
FUNCTION = r"( *)cp?def (?:[\w ]+ )?(\w+)\((.*)\)"
# These run no Python code, on the types that we give them.
LEAVES = {"len", "min", "max", "type", "isinstance", "range", "drop_front", "get_ident"}
CONTAINER_METHODS = {"append", "extend", "add", "discard", "pop"}
ALLOCATING = (ast.List, ast.Dict, ast.Set, ast.comprehension, ast.Slice, ast.Lambda, ast.Raise)


@dataclass
class Scope:
    """A compiled class, or a module's own functions."""

    path: Path
    base: str | None = None
    fields: dict[str, str] = field(default_factory=dict)
    functions: dict[str, dict[str, str]] = field(default_factory=dict)  # With their variables.
    bodies: dict[str, ast.AST] = field(default_factory=dict)


scopes: dict[str, Scope] = {}


def read_declarations(pxd: Path) -> Iterator[str]:
    scope = module = scopes[str(pxd)] = Scope(pxd.with_suffix(".py"))
    variables: dict[str, str] = {}
    for number, line in enumerate(pxd.read_text().splitlines(), 1):
        if found := re.match(r"cdef class (\w+)(?:\((\w+)\))?:", line):
            scope = scopes[found[1]] = Scope(module.path, found[2])
        elif found := re.fullmatch(FIELD, line):
            kind, names, comment = found[1], found[3], found[4] or ""
            scope.fields |= dict.fromkeys(names.split(", "), kind)
            is_object = not re.fullmatch(NUMBER, kind) and names != "__weakref__"
            if is_object and not re.search(OWNER, comment):
                yield f"{pxd}:{number}: say who owns {names}, in a comment that matches {OWNER!r}"
        elif found := re.match(FUNCTION, line):
            variables |= {name: kind for kind, name in re.findall(r"(\w+) (\w+)", found[3])}
            (scope if found[1] else module).functions[found[2]], variables = variables, {}
        else:
            variables |= dict(re.findall(r"(\w+)=(\w+)", line))
    for node in ast.parse(module.path.read_text()).body:
        if isinstance(node, ast.ClassDef) and node.name in scopes:
            scopes[node.name].bodies = {getattr(each, "name", ""): each for each in node.body}
        elif isinstance(node, ast.FunctionDef):
            module.bodies[node.name] = node


def lineage(kind: str | None) -> Iterator[tuple[str, Scope]]:
    while kind in scopes:
        yield kind, scopes[kind]
        kind = scopes[kind].base


def type_of(node: ast.AST | None, variables: dict[str, str]) -> str | None:
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if isinstance(node, ast.Attribute):
        owners = lineage(type_of(node.value, variables))
        return next((s.fields[node.attr] for _, s in owners if node.attr in s.fields), None)
    return None


def breaches(section: list[ast.stmt], kind: str, function: str) -> Iterator[str]:
    scope = scopes[kind]
    variables = {**scope.functions.get(function, {}), "self": kind}
    for node in (node for statement in section for node in ast.walk(statement)):
        if isinstance(node, ALLOCATING):
            yield f"{scope.path}: {function}() makes an object under a mutex: make it before"
        if not isinstance(node, ast.Call):
            continue
        if isinstance(node.func, ast.Attribute):
            name, owner = node.func.attr, type_of(node.func.value, variables)
            is_leaf = owner in ("list", "set") and name in CONTAINER_METHODS
        else:
            name, owner = ast.unparse(node.func), str(scope.path.with_suffix(".pxd"))
            is_leaf = name in LEAVES
        definer = next((each for each, s in lineage(owner) if name in s.functions), None)
        if definer is not None:
            yield from breaches(scopes[definer].bodies[name].body, definer, name)
        elif not is_leaf:
            yield f"{scope.path}:{node.lineno}: {name}() may run Python code under a mutex"


def check_sections(kind: str) -> Iterator[str]:
    for function, body in scopes[kind].bodies.items():
        variables = {**scopes[kind].functions.get(function, {}), "self": kind}
        for node in ast.walk(body):
            lock = node.items[0].context_expr if isinstance(node, ast.With) else None
            if type_of(lock, variables) == "cython.pymutex":
                yield from breaches(node.body, kind, function)


def main() -> int:
    declarations = sorted(Path("src").rglob("*.pxd"))
    faults = [fault for pxd in declarations for fault in read_declarations(pxd)]
    faults += [fault for kind in scopes for fault in check_sections(kind)]
    for fault in dict.fromkeys(faults):
        print(fault)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
