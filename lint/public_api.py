"""griffe's check of the public API against a released commit, which is this script's argument.

It leaves out the constructors of classes that only loopgroup makes: they take private types.
"""

import sys

import griffe

MADE_BY_US = {
    *("ByteStream", "Channel", "EventLoop", "Future", "HandlerContext", "MessageStream"),
    *("PerLoop", "Pipeline", "ScheduledFuture", "Server", "TaskGroup"),
}


def matters(breakage: griffe.Breakage) -> bool:
    owner, _, name = breakage.obj.path.rpartition(".")
    return not (name == "__init__" and owner.rpartition(".")[2] in MADE_BY_US)


def main(released: str) -> int:
    options = {"search_paths": ["src"], "resolve_aliases": True, "allow_inspection": False}
    old = griffe.load_git("loopgroup", ref=released, **options)
    new = griffe.load("loopgroup", try_relative_path=False, **options)
    breakages = list(filter(matters, griffe.find_breaking_changes(old, new)))
    for breakage in breakages:
        print(breakage.explain())
    return bool(breakages)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
