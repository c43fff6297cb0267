"""What is measured. The cases of one suite take turns, round after round."""

from functools import partial

PEERS = ("uvloop", "zuvloop", "rloop")
HANDLER_MICROSECONDS = (0, 2, 5, 10, 20, 50)
LOOP_COUNTS = (1, 2, 4, 8)
TIMER_COUNTS = (1000, 30_000, 1_000_000)
ITEM_COUNTS = (10_000, 1_000_000)

OURS = {
    "loopgroup, stream handler": ("stream",),
    "loopgroup, pipeline": ("pipeline",),
    "protocol on loopgroup": ("protocol", "loopgroup"),
}
THEIRS = {"protocol on uvloop": ("protocol", "uvloop"), "anyio on uvloop": ("anyio", "uvloop")}


def echo(bench):
    servers = {
        **OURS,
        "loopgroup, stream handler, trio": ("stream", "trio"),
        **{f"protocol on {peer}": ("protocol", peer) for peer in PEERS},
        **{f"anyio on {lib}": ("anyio", lib) for lib in ("loopgroup", "uvloop", "zuvloop", "trio")},
        "trio": ("native", "trio"),
    }
    cases = {name: partial(bench.echo, *server) for name, server in servers.items()}
    cases["loopgroup, stream handler (3.14t)"] = partial(bench.echo, "stream", python="free")
    cases["tonio (3.14t)"] = partial(bench.echo, "native", "tonio", python="free")
    cases["C epoll"] = bench.floor
    if bench.has_netty:
        cases["Netty"] = bench.netty
    return cases


def shapes(bench):
    loads = {
        "one connection": {"connections": 1},
        "100 B": {"size": 100},
        "64 KiB": {"size": 65536},
        "a connection a message": {"mode": "reconnect"},
    }
    if bench.has_tls:
        loads["TLS"] = {"mode": "tls"}
    return {
        f"{shape}: {name}": partial(bench.echo, *server, **load)
        for shape, load in loads.items()
        for name, server in (OURS | THEIRS).items()
    }


def idle(bench):
    return {
        f"{style} {count}": partial(bench.echo, style, idle=count)
        for style in ("pipeline", "stream")
        for count in (0, 10_000)
    }


def cores(bench):
    burn = partial(bench.echo, python="free", burn_us=500)
    return {
        **{f"loopgroup {loops}": partial(burn, "stream", loops=loops) for loops in LOOP_COUNTS},
        **{f"tonio {loops}": partial(burn, "native", "tonio", loops=loops) for loops in (1, 2)},
    }


def ping_pong(bench):
    cases = {}
    for python in ("gil", "free"):
        play = partial(bench.ping_pong, python=python)
        for loops in LOOP_COUNTS:
            cases[f"{python} loopgroup {loops}"] = partial(play, "loopgroup", loops)
        for threads in (1, 2):
            cases[f"{python} loopgroup streams {threads}"] = partial(
                play, "loopgroup", threads, style="stream"
            )
            for peer in (*PEERS, "asyncio"):
                cases[f"{python} {peer} {threads}"] = partial(play, peer, threads)
    return cases


def handler_time(bench):
    return {
        f"{burn} {loops}": partial(bench.ping_pong, "loopgroup", loops, burn_us=burn)
        for burn in HANDLER_MICROSECONDS
        for loops in (1, 2)
    }


def calls(bench):
    call = partial(bench.script, "gil", "calls.py")
    cases = {
        f"{target} {host} {callers}": partial(call, "bridge", target, host, callers, bench.seconds)
        for host in ("trio", "asyncio")
        for callers in (1, 100)
        for target in ("group", "portal")
    }
    for library in ("loopgroup", "uvloop"):
        cases[library] = partial(call, "primitives", library, bench.seconds / 2)
    return cases | {f"timers {count}": partial(call, "timers", count) for count in TIMER_COUNTS}


def fan_out(bench):
    return {str(n): partial(bench.script, "gil", "calls.py", "fan_out", n) for n in ITEM_COUNTS}


def asgi(bench):
    if not bench.has_wrk:
        return {}
    ours = ("loopgroup", "asgi", "asgi_app:app", "--loops")
    theirs = ("uvicorn", "asgi_app:app", "--loop", "uvloop", "--workers")
    burn = partial(bench.http, python="free", burn_us=1000)
    return {
        "loopgroup": partial(bench.http, *ours, 1),
        "uvicorn": partial(bench.http, *theirs, 1),
        "burn loopgroup 1": partial(burn, *ours, 1),
        "burn loopgroup 2": partial(burn, *ours, 2),
        "burn uvicorn 2": partial(burn, *theirs, 2),
    }


SUITES = {
    suite.__name__: suite
    for suite in (echo, shapes, idle, cores, ping_pong, handler_time, calls, fan_out, asgi)
}
# Memory does not vary as speed does, and a million items take a while.
SINGLE_ROUND = {"fan_out"}
