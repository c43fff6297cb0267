"""The tables and charts of docs/performance.md."""

import re
from pathlib import Path

from . import charts
from .suites import ITEM_COUNTS, LOOP_COUNTS, OURS, PEERS, SUITES, THEIRS, TIMER_COUNTS

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def figures(suite, figure="rate"):
    return {name: case[figure] for name, case in suite.items() if figure in case}


def echo_ratios(suite):
    rate, cpu = figures(suite), figures(suite, "cpu_us")
    best = max(rate[f"anyio on {peer}"] for peer in ("uvloop", "zuvloop", "trio"))
    cheapest = min(cpu[f"protocol on {peer}"] for peer in ("uvloop", "zuvloop"))
    stream = rate["loopgroup, stream handler"]
    anyios, protocols = (
        "the best of anyio on uvloop, zuvloop and trio",
        "the best protocol on uvloop or zuvloop",
    )
    yield "Echo, stream handler", anyios, stream / best, 2.0
    yield "The same", "anyio on uvloop", stream / rate["anyio on uvloop"], 2.0
    on_trio = rate["loopgroup, stream handler, trio"]
    yield 'The same with `library="trio"`', "anyio on trio", on_trio / rate["anyio on trio"], 1.1
    yield "Unchanged anyio echo on our loop", anyios, rate["anyio on loopgroup"] / best, 1.0
    for work, case in ("pipeline", "loopgroup, pipeline"), ("protocol", "protocol on loopgroup"):
        yield f"Echo as a {work}, per CPU second", protocols, cheapest / cpu[case], 1.0


def shapes_ratios(suite):
    median = figures(suite, "p50_us")
    for work, ours, theirs in [
        ("protocol", "protocol on loopgroup", "protocol on uvloop"),
        ("stream handler", "loopgroup, stream handler", "anyio on uvloop"),
    ]:
        ratio = median[f"one connection: {theirs}"] / median[f"one connection: {ours}"]
        yield f"Speed of a lone connection's round trip, {work}", theirs, ratio, 0.91


def idle_ratios(suite):
    cpu = figures(suite, "cpu_us")
    for style in ("pipeline", "stream"):
        work = f"Echo ({style}) beside 10,000 idle connections, per CPU second"
        yield work, "with none", cpu[f"{style} 0"] / cpu[f"{style} 10000"], 0.9


def cores_ratios(suite):
    rate = figures(suite)
    work = "Handlers that burn 0.5 ms, two loops, 3.14t"
    yield work, "one loop", rate["loopgroup 2"] / rate["loopgroup 1"], 1.8


def ping_pong_ratios(suite):
    rate = figures(suite)
    for python, label, aim in ("gil", "GIL on", 1.5), ("free", "3.14t", 1.0):
        ours, work = rate[f"{python} loopgroup 2"], f"Ping-pong on two loops, {label}"
        best = max(rate[f"{python} {peer} {n}"] for peer in (*PEERS, "asyncio") for n in (1, 2))
        yield work, "one loop", ours / rate[f"{python} loopgroup 1"], 1.5
        yield "The same", "the best peer on one or two threads", ours / best, aim


def handler_time_ratios(suite):
    worst = min(charts.second_loop_gains(suite).values())
    yield "Two loops, GIL on, at the worst handler time", "one loop", worst, 0.9


def calls_ratios(suite):
    rate = figures(suite)
    for host in ("trio", "asyncio"):
        for callers, who, aim in (1, "1 caller", 1.8), (100, "100 callers", 4.0):
            ratio = rate[f"group {host} {callers}"] / rate[f"portal {host} {callers}"]
            yield f"`await group.run` from {host}, {who}", "`BlockingPortal.call_async`", ratio, aim
    for call, ours in suite["loopgroup"].items():
        work = {"call_later_and_cancel": "`call_later` and cancel", "task_switch": "A task switch"}
        yield work.get(call, f"`{call}`"), "uvloop", ours / suite["uvloop"][call], 1.0


def asgi_ratios(suite):
    rate = figures(suite)
    two, work = rate["burn loopgroup 2"], "ASGI that burns 1 ms, two loops, 3.14t"
    yield "ASGI, one loop", "uvicorn on uvloop", rate["loopgroup"] / rate["uvicorn"], 1.0
    yield work, "one loop", two / rate["burn loopgroup 1"], 1.7
    yield "The same", "`uvicorn --workers 2`", two / rate["burn uvicorn 2"], 0.9


RATIOS = {
    "echo": echo_ratios,
    "shapes": shapes_ratios,
    "idle": idle_ratios,
    "cores": cores_ratios,
    "ping_pong": ping_pong_ratios,
    "handler_time": handler_time_ratios,
    "calls": calls_ratios,
    "asgi": asgi_ratios,
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def ratio_table(results):
    rows = [
        (work, against, f"{ratio:.2f} x" + " (short)" * (round(ratio, 2) < aim), f"{aim:g} x")
        for name, ratios in RATIOS.items()
        if results.get(name)
        for work, against, ratio, aim in ratios(results[name])
    ]
    return table(["Work", "Against", "Measured", "Aim"], rows)


def detail_tables(results):
    echo = sorted(results["echo"].items(), key=lambda item: -item[1]["rate"])
    yield (
        "echo",
        table(
            ["Server", "Messages a second", "CPU µs a message", "p99 µs"],
            [
                (n, f"{c['rate']:,.0f}", f"{c['cpu_us']:.1f}", f"{c['p99_us']:,.0f}")
                for n, c in echo
            ],
        ),
    )
    rate, servers = figures(results["shapes"]), list(OURS | THEIRS)
    shapes = dict.fromkeys(name.split(":")[0] for name in rate)
    yield (
        "shapes",
        table(
            ["Messages a second", *servers],
            [(shape, *(f"{rate[f'{shape}: {s}']:,.0f}" for s in servers)) for shape in shapes],
        ),
    )
    rate = figures(results["ping_pong"]) | figures(results["cores"])
    labels = {
        f"{python} {player}": f"Ping-pong, {label}: {player}"
        for python, label in (("gil", "GIL on"), ("free", "3.14t"))
        for player in ("loopgroup", "loopgroup streams", *PEERS, "asyncio")
    } | {name: f"Burning 0.5 ms, 3.14t: {name}" for name in ("loopgroup", "tonio")}
    yield (
        "threads",
        table(
            ["Messages a second, by threads", *LOOP_COUNTS],
            [
                (
                    label,
                    *(
                        f"{rate[f'{key} {n}']:,.0f}" if f"{key} {n}" in rate else ""
                        for n in LOOP_COUNTS
                    ),
                )
                for key, label in labels.items()
            ],
        ),
    )
    idle, http = figures(results["idle"], "idle_bytes"), figures(results["asgi"], "mib")
    yield (
        "costs",
        table(
            ["Cost", "Measured"],
            [
                (
                    "An idle connection with a pipeline (aim: 2 KiB)",
                    f"{idle['pipeline 10000'] / 1024:.2f} KiB",
                ),
                (
                    "An idle connection with a stream handler (aim: 6 KiB)",
                    f"{idle['stream 10000'] / 1024:.2f} KiB",
                ),
                *(
                    (
                        f"A timer, beside {n:,} that are pending",
                        f"{results['calls'][f'timers {n}']['us']:.2f} µs",
                    )
                    for n in TIMER_COUNTS
                ),
                *(
                    (
                        f"A process that puts {n:,} items through `as_completed`",
                        f"{results['fan_out'][str(n)]['mib']:.1f} MiB",
                    )
                    for n in ITEM_COUNTS
                ),
                ("ASGI on two loops, 3.14t", f"{http['burn loopgroup 2']:.0f} MiB"),
                ("`uvicorn --workers 2`, 3.14t", f"{http['burn uvicorn 2']:.0f} MiB"),
            ],
        ),
    )


def show(results):
    print(f"\n{ratio_table(results)}")


def publish(results):
    if missing := [name for name in SUITES if not results.get(name)]:
        raise SystemExit(f"nothing was published: run {', '.join(missing)} first")
    page = PAGE.read_text()
    for name, text in [("ratios", ratio_table(results)), *detail_tables(results)]:
        page = re.sub(
            f"(<!-- {name} -->).*?(<!-- end -->)", f"\\1\n\n{text}\n\n\\2", page, flags=re.S
        )
    PAGE.write_text(page)
    charts.draw_echo(results["echo"], PAGE.parent / "charts" / "echo.svg")
    charts.draw_second_loop(results["handler_time"], PAGE.parent / "charts" / "second-loop.svg")
