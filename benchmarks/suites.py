"""What is measured. The cases of one suite take turns, round after round."""

from functools import partial

from .web import has_twenty_rows

PEERS = ("uvloop", "zuvloop", "rloop", "aiofastnet")
HANDLER_MICROSECONDS = (0, 5, 20, 50)
LOOP_COUNTS = (1, 2, 4)
TIMER_COUNTS = (1000, 1_000_000)
LIBRARY_LOOPS = ("loopgroup", "uvloop", "zuvloop")
QUEUE_SIZES = (1, 100)
ITEM_COUNTS = (10_000, 1_000_000)

STREAM = "loopgroup, stream handler"
TRIO_STREAM = "loopgroup, stream handler, trio"
PIPELINE = "loopgroup, pipeline"
PROTOCOL = "protocol on loopgroup"
ANYIO = "anyio on loopgroup"
SERVERS = {
    STREAM: ("stream",),
    TRIO_STREAM: ("stream", "trio"),
    PIPELINE: ("pipeline",),
    **{f"protocol on {library}": ("protocol", library) for library in ("loopgroup", *PEERS)},
    **{f"anyio on {lib}": ("anyio", lib) for lib in ("loopgroup", "uvloop", "zuvloop", "trio")},
    "trio": ("native", "trio"),
}


def echo(bench):
    cases = {name: partial(bench.echo, *server) for name, server in SERVERS.items()}
    cases[f"{STREAM} (3.14t)"] = partial(bench.echo, "stream", python="free")
    cases["tonio (3.14t)"] = partial(bench.echo, "native", "tonio", python="free")
    for library in ("loopgroup", "uvloop", "zuvloop"):
        cases[f"anyio on {library} (3.14t)"] = partial(bench.echo, "anyio", library, python="free")
    cases["C on epoll"] = partial(bench.floor)
    if bench.has_netty:
        cases["Netty"] = partial(bench.netty)
    return cases


def shapes(bench):
    usual = [PIPELINE, PROTOCOL, "protocol on uvloop", STREAM, "anyio on uvloop", ANYIO]
    loads = {
        "One connection": ({"connections": 1}, [*usual, TRIO_STREAM, "anyio on trio"]),
        "A connection a message": ({"mode": "reconnect"}, usual),
        "64 KiB": ({"size": 65536}, usual),
        "TLS": ({"mode": "tls"}, usual if bench.has_tls else []),
        "UDP": ({"mode": "udp"}, usual[:3]),
    }
    return {
        f"{shape}: {name}": partial(bench.echo, *SERVERS[name], **load)
        for shape, (load, servers) in loads.items()
        for name in servers
    }


def http_client(bench):
    return {
        f"{python} {library}": partial(bench.http_client, library, python=python)
        for python in ("gil", "free")
        for library in ("loopgroup", "uvloop", "zuvloop", "trio")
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
    cases = {"C 1": partial(bench.ping_pong_floor)}
    for python in ("gil", "free"):
        play = partial(bench.ping_pong, python=python)
        for loops in LOOP_COUNTS:
            cases[f"{python} loopgroup {loops}"] = partial(play, "loopgroup", loops)
        for threads in (1, 2):
            cases[f"{python} loopgroup streams {threads}"] = partial(
                play, "loopgroup", threads, style="stream"
            )
        for peer in (*PEERS, "asyncio"):
            # Without the GIL, no peer is at its best on one thread.
            for threads in (1, 2) if python == "gil" else (2,):
                cases[f"{python} {peer} {threads}"] = partial(play, peer, threads)
    return cases


def tls(bench):
    return {
        f"{library} {threads}": partial(bench.ping_pong, library, threads, style="tls")
        for library in ("loopgroup", "uvloop", "aiofastnet")
        for threads in (1, 2)
    }


def handler_time(bench):
    return {
        f"{burn} {loops}": partial(bench.ping_pong, "loopgroup", loops, burn_us=burn)
        for burn in HANDLER_MICROSECONDS
        for loops in (1, 2)
    }


def calls(bench):
    call = partial(bench.script, "calls.py")
    cases = {
        f"{target} {host} {callers}": partial(call, "bridge", target, host, callers)
        for host in ("trio", "asyncio")
        for callers in (1, 100)
        for target in ("group", "portal")
    }
    for name in ("call_soon", "task_switch", "call_soon_threadsafe", "call_later"):
        for library in ("loopgroup", "uvloop", "zuvloop"):
            cases[f"{name} {library}"] = partial(call, "primitive", name, library)
    for callers in (1, 100):
        for library in ("loopgroup", "multiloop"):
            cases[f"{library} {callers}"] = partial(call, "pool", library, callers, python="free")
    return cases


# Each is a function of anyio_programs.py, and gets a row for each Python.
ANYIO_PROGRAMS = {
    "timeout": "`move_on_after` round a checkpoint",
    "lock": "An uncontended `Lock`",
    "ten_tasks": "Start ten tasks and join them",
    "cancel_group": "Cancel a task group with a waiting child",
    "memory_stream": "anyio's memory stream",
    "to_thread": "`anyio.to_thread.run_sync`, 32 callers",
    "to_thread_lone": "`anyio.to_thread.run_sync`, one caller",
    "asyncio_to_thread": "`asyncio.to_thread`, 32 callers",
    "fastapi_def": "A FastAPI `def` endpoint with a dependency, 32 callers in process",
    "fastapi_middleware": "FastAPI with an `http` middleware, called in process",
}


def anyio_peers(program):
    return ("uvloop", "zuvloop", *(() if program.startswith("asyncio") else ("trio",)))


def backend(bench):
    return {
        f"{python} {program} {library}": partial(
            bench.script, "anyio_programs.py", program, library, python=python
        )
        for python in ("gil", "free")
        for program in ANYIO_PROGRAMS
        for library in ("loopgroup", *anyio_peers(program))
    }


def queues(bench):
    run = partial(bench.script, "queues.py")
    return {
        f"{python} {library} {size}": partial(run, library, size, python=python)
        for python in ("gil", "free")
        for size in QUEUE_SIZES
        for library in ("loopgroup", "aiologic", "culsans", "multiloop")
        if library != "multiloop" or python == "free"
    }


def libraries(bench):
    cases = {}
    for loop in LIBRARY_LOOPS:
        cases[f"websockets {loop}"] = partial(bench.script, "libraries.py", "websockets", loop)
        if bench.has_redis:
            cases[f"redis {loop}"] = partial(bench.redis_client, loop)
    return cases


def aiohttp(bench):
    if not bench.has_wrk:
        return {}
    serve = partial(bench.http, "libraries", is_right=b'{"hello": "world"}'.__eq__)
    burn = partial(serve, "aiohttp-per-loop", python="free", burn_us=500)
    cases = {loop: partial(serve, "aiohttp", loop) for loop in LIBRARY_LOOPS}
    return cases | {f"burn {loops}": partial(burn, loops) for loops in (1, 2)}


def broadcast(bench):
    return {place: partial(bench.script, "broadcast.py", place) for place in ("own", "other")}


def bulk(bench):
    names = ["send_file", "sendfile", *(["relay", "haproxy"] if bench.has_haproxy else [])]
    return {name: partial(bench.script, "bulk.py", name, stretch=2) for name in names}


def scale(bench):
    call = partial(bench.script, "calls.py", warm_up=0)
    return {
        "slow receiver": partial(
            bench.script, "queues.py", "loopgroup", 100, "slow", warm_up=0.5, stretch=50
        ),
        **{f"items {count}": partial(call, "fan_out", count) for count in ITEM_COUNTS},
        # Last: the two above have no warm-up, and would still be starting while these are timed.
        **{f"timers {count}": partial(call, "timers", count, warm_up=1) for count in TIMER_COUNTS},
    }


LOOPGROUP = ("loopgroup", "asgi", "--http", "httptools")
UVICORN = ("uvicorn", "--http", "httptools", "--loop", "uvloop")
GRANIAN = ("granian", "--interface", "asgi", "--loop", "uvloop")
TWO_WORKERS = {
    "uvicorn --workers 2": (*UVICORN, "--workers", 2),
    "granian --workers 2": (*GRANIAN, "--workers", 2),
}


def asgi(bench):
    if not bench.has_wrk:
        return {}
    ours, theirs = (*LOOPGROUP, "asgi_app:app", "--loops"), (*UVICORN, "asgi_app:app", "--workers")
    burn = partial(bench.http, python="free", burn_us=1000)
    return {
        "loopgroup": partial(bench.http, *ours, 1),
        "uvicorn": partial(bench.http, *theirs, 1),
        "burn loopgroup 1": partial(burn, *ours, 1),
        "burn loopgroup 2": partial(burn, *ours, 2),
        "burn uvicorn 2": partial(burn, *theirs, 2),
    }


def fastapi(bench, python, path, *modes):
    servers = {mode: (*LOOPGROUP, *mode.split()) for mode in modes} | TWO_WORKERS
    options = {"python": python, "path": path, "is_right": has_twenty_rows}
    return {
        name: partial(bench.http, *command, "fastapi_app:app", **options)
        for name, command in servers.items()
        if bench.has_wrk
    }


FASTAPI_MODES = {
    "gil": ("--workers 2", "--loops 2", "--loops 1"),
    "free": ("--loops 2", "--loops 2 --app-per-loop"),
}
FASTAPI = {
    f"fastapi_{path}_{python}": lambda bench, python=python, path=path: fastapi(
        bench, python, f"/{path}", *FASTAPI_MODES[python]
    )
    for python in FASTAPI_MODES
    for path in ("sqlite", "rows", "database")
}

SUITES = {
    suite.__name__: suite
    for suite in (
        echo,
        shapes,
        http_client,
        idle,
        bulk,
        ping_pong,
        tls,
        cores,
        handler_time,
        calls,
        backend,
        queues,
        libraries,
        aiohttp,
        broadcast,
        scale,
        asgi,
    )
} | FASTAPI
# A million items take a while, and wrk cannot run for less than a second.
MOST_ROUNDS = {"scale": 1, "backend": 40, "asgi": 5, "aiohttp": 9} | dict.fromkeys(FASTAPI, 9)
