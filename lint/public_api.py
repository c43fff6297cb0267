"""griffe's check of the public API against a released commit, which is this script's argument.

It leaves out the constructors of classes that only loopgroup makes, which take private types, and
the names of our private base classes. What those pass on to a public class is still checked.
"""

import sys

import griffe

MADE_BY_US = {
    *("ByteStream", "Channel", "EventLoop", "Future", "HandlerContext", "MessageStream"),
    *("PerLoop", "Pipeline", "ScheduledFuture", "Server", "TaskGroup", "_Stream"),
}


def bases_of(classes: list[griffe.Class]) -> set[str]:
    return {str(getattr(base, "canonical_path", base)) for each in classes for base in each.bases}


def matters(breakage: griffe.Breakage, exported: dict[str, str]) -> bool:
    """`exported` maps where each public name was defined to where it is now."""
    if breakage.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:
        old = {str(getattr(base, "canonical_path", base)) for base in breakage.old_value}
        public = {base for base in old if base in exported or not base.startswith("loopgroup._")}
        inherited = bases_of([breakage.obj, *breakage.obj.mro()])
        return any(exported.get(base, base) not in inherited for base in public)
    owner, _, name = breakage.obj.path.rpartition(".")
    return not (name == "__init__" and owner.rpartition(".")[2] in MADE_BY_US)


def main(released: str) -> int:
    options = {"search_paths": ["src"], "resolve_aliases": True, "allow_inspection": False}
    old = griffe.load_git("loopgroup", ref=released, **options)
    new = griffe.load("loopgroup", try_relative_path=False, **options)
    exported = {
        member.canonical_path: new.members.get(name, member).canonical_path
        for name, member in old.members.items()
        if member.is_public
    }
    changes = griffe.find_breaking_changes(old, new)
    breakages = [change for change in changes if matters(change, exported)]
    for breakage in breakages:
        print(breakage.explain())
    return bool(breakages)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
