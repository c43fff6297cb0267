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


def matters(breakage: griffe.Breakage, exported: set[str]) -> bool:
    if breakage.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:
        bases = {str(getattr(base, "canonical_path", base)) for base in breakage.old_value}
        return any(base in exported or not base.startswith("loopgroup._") for base in bases)
    owner, _, name = breakage.obj.path.rpartition(".")
    return not (name == "__init__" and owner.rpartition(".")[2] in MADE_BY_US)


def main(released: str) -> int:
    options = {"search_paths": ["src"], "resolve_aliases": True, "allow_inspection": False}
    old = griffe.load_git("loopgroup", ref=released, **options)
    new = griffe.load("loopgroup", try_relative_path=False, **options)
    exported = {member.canonical_path for member in old.members.values() if member.is_public}
    changes = griffe.find_breaking_changes(old, new)
    breakages = [change for change in changes if matters(change, exported)]
    for breakage in breakages:
        print(breakage.explain())
    return bool(breakages)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
