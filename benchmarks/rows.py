"""The ratios. Each compares cases of one suite, round by round."""

import statistics
from typing import NamedTuple

from .suites import (
    ANYIO,
    ANYIO_PROGRAMS,
    HANDLER_MICROSECONDS,
    PIPELINE,
    PROTOCOL,
    QUEUE_SIZES,
    STREAM,
    TRIO_STREAM,
    anyio_peers,
)

BASELINE = " (baseline)"


def median(runs, figure="rate"):
    return statistics.median(run[figure] for run in runs)


class Row(NamedTuple):
    name: str
    suite: str
    work: str
    ours: str
    against: str
    theirs: tuple[str, ...]
    figure: str = "rate"  # Any other is a cost.

    def speeds(self, runs):
        return [run["rate"] if self.figure == "rate" else 1 / run[self.figure] for run in runs]

    def best_peer(self, cases):
        """By its median. The best of each round would favour whichever side has more entrants."""
        peers = [name for name in self.theirs if name in cases]
        return max(peers, key=lambda name: statistics.median(self.speeds(cases[name])))

    def ratios(self, cases, suffix=""):
        """One for each round, or none if a side was not measured."""
        if self.ours + suffix not in cases or not any(name in cases for name in self.theirs):
            return []
        ours, theirs = cases[self.ours + suffix], cases[self.best_peer(cases)]
        return [a / b for a, b in zip(self.speeds(ours), self.speeds(theirs), strict=True)]


def best(against, pattern, peers, threads=("",)):
    return against, tuple(pattern.format(peer, n) for peer in peers for n in threads)


def only(against, case=None):
    return against, (case or against,)


def echo_rows():
    anyios = best("the best anyio", "anyio on {}", ["uvloop", "zuvloop", "trio"])
    protocols = best("the best protocol", "protocol on {}", ["uvloop", "zuvloop", "aiofastnet"])
    yield "stream", "Stream echo", STREAM, *anyios
    yield "stream-c", "The same", STREAM, *only("C on epoll")
    yield "trio", 'Stream echo with `library="trio"`', TRIO_STREAM, *only("anyio on trio")
    yield "anyio", "Unchanged anyio echo on our loop", ANYIO, *anyios
    yield "anyio-uvloop", "The same", ANYIO, *only("anyio on uvloop")
    yield "anyio-trio", "The same", ANYIO, *only("anyio on trio")
    free = best("the best anyio", "anyio on {} (3.14t)", ["uvloop", "zuvloop"])
    yield "anyio-free", "The same on 3.14t", f"{ANYIO} (3.14t)", *free
    yield "pipeline", "Pipeline echo, for each CPU second", PIPELINE, *protocols, "cpu_us"
    yield "protocol", "Protocol echo, for each CPU second", PROTOCOL, *protocols, "cpu_us"


def shapes_rows():
    uvloop = "protocol on uvloop"
    for name, shape, style, ours, theirs in [
        ("lone-stream", "One connection", "stream", STREAM, "anyio on uvloop"),
        ("lone-anyio", "One connection", "unchanged anyio", ANYIO, "anyio on uvloop"),
        ("lone-trio", "One connection", "trio stream", TRIO_STREAM, "anyio on trio"),
        ("lone-protocol", "One connection", "protocol", PROTOCOL, uvloop),
        ("short-stream", "A connection a message", "stream", STREAM, uvloop),
        ("short-anyio", "A connection a message", "unchanged anyio", ANYIO, "anyio on uvloop"),
        ("short-pipeline", "A connection a message", "pipeline", PIPELINE, uvloop),
        ("short-protocol", "A connection a message", "protocol", PROTOCOL, uvloop),
        ("large-stream", "64 KiB", "stream", STREAM, "anyio on uvloop"),
        ("large-anyio", "64 KiB", "unchanged anyio", ANYIO, "anyio on uvloop"),
        ("large-pipeline", "64 KiB", "pipeline", PIPELINE, uvloop),
        ("large-protocol", "64 KiB", "protocol", PROTOCOL, uvloop),
        ("udp-pipeline", "UDP", "pipeline", PIPELINE, uvloop),
        ("udp-protocol", "UDP", "protocol", PROTOCOL, uvloop),
    ]:
        yield name, f"{shape}: {style}", f"{shape}: {ours}", *only(theirs, f"{shape}: {theirs}")


def http_client_rows():
    work = "An httpx client, 8 callers, for each CPU second"
    for name, label, python in ("httpx", work, "gil"), ("httpx-free", "The same on 3.14t", "free"):
        peers = best("the best anyio", python + " {}", ["uvloop", "zuvloop", "trio"])
        yield name, label, f"{python} loopgroup", *peers, "cpu_us"


def idle_rows():
    for style in ("pipeline", "stream"):
        work = f"{style.title()} echo beside 10,000 idle connections, for each CPU second"
        yield f"idle-{style}", work, f"{style} 10000", *only("with none", f"{style} 0"), "cpu_us"


def bulk_rows():
    yield "send-file", "`send_file`", "send_file", *only("a bare `os.sendfile` loop", "sendfile")
    yield "relay", "`relay`", "relay", *only("HAProxy", "haproxy")


def cores_rows():
    work = "Handlers that burn 0.5 ms, two loops, 3.14t"
    yield "burn", work, "loopgroup 2", *only("one loop", "loopgroup 1")


def ping_pong_rows():
    peers = ["uvloop", "zuvloop", "rloop", "aiofastnet", "asyncio"]
    ours = "gil loopgroup 1"
    yield "pong", "Protocol ping-pong", ours, *best("the best peer", "gil {} 1", peers)
    yield "pong-c", "The same", ours, *only("C on epoll", "C 1")
    for python, label in ("gil", "GIL on"), ("free", "3.14t"):
        ours, one_loop = f"{python} loopgroup 2", only("one loop", f"{python} loopgroup 1")
        others = best("the best peer on one or two threads", python + " {} {}", peers, (1, 2))
        yield f"pong-{python}", f"Ping-pong on two loops, {label}", ours, *one_loop
        yield f"pong-{python}-peers", "The same", ours, *others


def tls_rows():
    yield "tls-uvloop", "asyncio `ssl=` ping-pong", "loopgroup 1", *only("uvloop", "uvloop 1")
    yield "tls-aiofastnet", "The same", "loopgroup 1", *only("aiofastnet", "aiofastnet 1")
    yield (
        "tls-two",
        "The same on two loops, GIL on",
        "loopgroup 2",
        *only("one loop", "loopgroup 1"),
    )


def handler_time_rows():
    us = HANDLER_MICROSECONDS[-1]
    work = f"Two loops, GIL on, {us} µs of Python a message"
    yield "gil-bound", work, f"{us} 2", *only("one loop", f"{us} 1")


def calls_rows():
    for host in ("trio", "asyncio"):
        for callers, who in (1, "1 caller"), (100, "100 callers"):
            portal = only("`BlockingPortal.call_async`", f"portal {host} {callers}")
            work = f"`await group.run` from {host}, {who}"
            yield f"run-{host}-{callers}", work, f"group {host} {callers}", *portal
    for callers, who in (1, "1 caller"), (100, "100 callers"):
        work = f"`await group.run` of an async function, {who}, 3.14t"
        peer = only("multiloop on uvloop", f"multiloop {callers}")
        yield f"run-async-{callers}", work, f"loopgroup {callers}", *peer
    for name, work in {
        "call_soon": "`call_soon`",
        "task_switch": "A task switch",
        "call_soon_threadsafe": "`call_soon_threadsafe`",
        "call_later": "`call_later` and cancel",
    }.items():
        ours = f"{name} loopgroup"
        yield name, work, ours, *only("zuvloop", f"{name} zuvloop")
        yield f"{name}-uvloop", "The same", ours, *only("uvloop", f"{name} uvloop")


def backend_rows():
    for python, label, suffix in ("gil", "", ""), ("free", ", 3.14t", "-free"):
        for program, work in ANYIO_PROGRAMS.items():
            case = f"{python} {program} {{}}"
            peers = best("the best anyio", case, anyio_peers(program))
            name = f"anyio-{program.replace('_', '-')}{suffix}"
            yield name, work + label, case.format("loopgroup"), *peers, "cpu_us"


def queues_rows():
    for python, label in ("gil", "GIL on"), ("free", "3.14t"):
        for size in QUEUE_SIZES:
            work = f"A memory object stream between two loops, buffer of {size}, {label}"
            peers = best(
                "the faster of aiologic and culsans",
                f"{python} {{}} {size}",
                ["aiologic", "culsans"],
            )
            yield f"queue-{python}-{size}", work, f"{python} loopgroup {size}", *peers
            if python == "free":
                peer = only("multiloop's channel", f"free multiloop {size}")
                yield f"queue-multiloop-{size}", "The same", f"free loopgroup {size}", *peer


def libraries_rows():
    for name, work in ("websockets", "A websockets echo"), ("redis", "redis-py's `get`"):
        ours = f"{name} loopgroup"
        yield name, work, ours, *only("zuvloop", f"{name} zuvloop")
        yield f"{name}-uvloop", "The same", ours, *only("uvloop", f"{name} uvloop")


def aiohttp_rows():
    yield "aiohttp-zuvloop", "aiohttp, a small JSON reply", "loopgroup", *only("zuvloop")
    yield "aiohttp-uvloop", "The same", "loopgroup", *only("uvloop")
    work = "aiohttp by `serve_per_loop`, burning 0.5 ms, two loops, 3.14t"
    yield "aiohttp-per-loop", work, "burn 2", *only("one loop", "burn 1")


def broadcast_rows():
    work = "`broadcast` to 20 channels from another loop, for each CPU second"
    yield "broadcast-other", work, "other", *only("from their own", "own")


def asgi_rows():
    ours, workers = "burn loopgroup 2", only("`uvicorn --workers 2`", "burn uvicorn 2")
    work = "An app that burns 1 ms, two loops, 3.14t"
    yield "asgi-one", "A bare app, one loop", "loopgroup", *only("uvicorn on uvloop", "uvicorn")
    yield "asgi-burn", work, ours, *only("one loop", "burn loopgroup 1")
    yield "asgi-workers", "The same", ours, *workers


def fastapi_rows():
    """A ratio of memory is the peer's over ours, so that more is better in every row."""
    for kind, path in ("def", "sqlite"), ("async", "rows"):
        for label, python, ours in ("", "gil", "--workers 2"), ("-free", "free", "--loops 2"):
            suite, name = f"fastapi_{path}_{python}", f"fastapi-{kind}{label}"
            work = f"FastAPI's `{kind}` endpoint, `{ours}`"
            uvicorn, granian = only("uvicorn --workers 2"), only("granian --workers 2")
            yield Row(name, suite, work, ours, *uvicorn)
            yield Row(f"{name}-granian", suite, "The same", ours, *granian)
            yield Row(f"{name}-memory", suite, "Its memory", ours, *uvicorn, "mib")


ROWS = [
    Row(name, rows.__name__.removesuffix("_rows"), *rest)
    for rows in (
        *(echo_rows, shapes_rows, http_client_rows, idle_rows, bulk_rows, ping_pong_rows, tls_rows),
        *(cores_rows, handler_time_rows, calls_rows, backend_rows, queues_rows),
        *(broadcast_rows, asgi_rows, libraries_rows, aiohttp_rows),
    )
    for name, *rest in rows()
] + list(fastapi_rows())
