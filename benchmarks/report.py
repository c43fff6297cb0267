"""What a run prints, and the tables and charts that it writes into the manual."""

import re
import statistics
from pathlib import Path

from .rows import BASELINE, ROWS, Row, median
from .suites import FASTAPI, ITEM_COUNTS, LOOP_COUNTS, PEERS, SERVERS, TIMER_COUNTS

DOCS = Path(__file__).parent.parent / "docs"
# The suites whose rows stand at each marker of the manual.
RATIO_TABLES = {
    "socket ratios": {"echo", "shapes", "http_client", "idle", "bulk"},
    "thread ratios": {"ping_pong", "tls", "cores", "handler_time"},
    "call ratios": {"calls", "queues", "broadcast"},
    "backend ratios": {"backend"},
    "library ratios": {"libraries", "aiohttp"},
    "asgi ratios": {"asgi"},
}
_NAMED_PEERS = (*PEERS, "asyncio", "trio", "aiologic", "culsans")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def with_range(values, places=2):
    """The median, and the range of the middle half."""
    low, middle, high = (
        statistics.quantiles(values, method="inclusive") if values[1:] else values * 3
    )
    return f"{middle:,.{places}f} ({low:,.{places}f} to {high:,.{places}f})"


def thousands(runs):
    return with_range([run["rate"] / 1000 for run in runs], 0 if median(runs) > 10_000 else 1)


def show_cases(suite, cases):
    print(f"\n{suite}")
    for name, runs in cases.items():
        shown = [f"{key} {median(runs, key):,.2f}" for key in runs[0] if median(runs, key)]
        print(f"  {name:62} {'  '.join(shown)}", flush=True)


def show_rows(rows, results):
    print()
    for row in rows:
        cases = results.get(row.suite, {})
        if ratios := row.ratios(cases):
            earlier = row.ratios(cases, BASELINE)
            baseline = f"baseline {with_range(earlier)}  " if earlier else ""
            print(f"{row.name:30} {with_range(ratios)}  {baseline}against {row.best_peer(cases)}")


def ratio_table(results, suites):
    lines = []
    for row in ROWS:
        if row.suite in suites and (ratios := row.ratios(results[row.suite])):
            winner = row.best_peer(results[row.suite]).split()
            names = [word for word in winner if word in _NAMED_PEERS]
            against = f"{row.against} ({names[0]})" if len(row.theirs) > 1 else row.against
            lines.append((row.work, against, with_range(ratios), f"`{row.name}`"))
    return table(["Work", "Against", "Ratio", "Row"], lines)


def echo_table(echo):
    return table(
        ["Server", "Thousand messages a second", "CPU µs a message", "p99 µs"],
        [
            (
                name,
                thousands(runs),
                f"{median(runs, 'cpu_us'):.1f}",
                f"{median(runs, 'p99_us'):,.0f}",
            )
            for name, runs in sorted(echo.items(), key=lambda item: -median(item[1]))
            if not name.endswith(BASELINE)
        ],
    )


def rate_table(corner, labels, columns, cases, pattern):
    """`pattern` makes a case's name from a label's key and a column."""
    lines = []
    for key, label in labels.items():
        names = [pattern.format(row=key, column=column) for column in columns]
        if any(name in cases for name in names):
            lines.append((label, *(thousands(cases[n]) if n in cases else "" for n in names)))
    return table([corner, *columns], lines)


def shapes_table(shapes):
    columns = list(dict.fromkeys(name.split(":")[0] for name in shapes))
    servers = {name: name for name in SERVERS}
    return rate_table("Thousand messages a second", servers, columns, shapes, "{column}: {row}")


def threads_table(ping_pong, tls, cores):
    players = ("loopgroup", "loopgroup streams", *PEERS, "asyncio")
    labels = {"C": "Ping-pong: C on epoll"}
    cases = ping_pong | {f"tls {name}": runs for name, runs in tls.items()}
    cases |= {f"burn {name}": runs for name, runs in cores.items()}
    for key, label in {
        "gil": "Ping-pong, GIL on",
        "free": "Ping-pong, 3.14t",
        "tls": "TLS ping-pong, GIL on",
        "burn": "Burning 0.5 ms, 3.14t",
    }.items():
        labels |= {f"{key} {player}": f"{label}: {player}" for player in (*players, "tonio")}
    corner = "Thousand messages a second, by threads"
    return rate_table(corner, labels, LOOP_COUNTS, cases, "{row} {column}")


def costs_table(idle, scale):
    lines = []
    for style, name in ("pipeline", "a pipeline"), ("stream", "a stream handler"):
        size = median(idle[f"{style} 10000"], "idle_bytes") / 1024
        lines.append((f"An idle connection with {name}", f"{size:.2f} KiB"))
    for n in TIMER_COUNTS:
        cost = median(scale[f"timers {n}"], "us")
        lines.append((f"A timer, beside {n:,} that are pending", f"{cost:.2f} µs"))
    for n in ITEM_COUNTS:
        peak = median(scale[f"items {n}"], "mib")
        lines.append((f"A process that puts {n:,} items through `as_completed`", f"{peak:.1f} MiB"))
    growth = median(scale["slow receiver"], "mib")
    lines.append(("Growth while 64 KiB items flood a stream's slow receiver", f"{growth:.1f} MiB"))
    return table(["Cost", "Measured"], lines)


def fastapi_table(cases):
    def against(peer, name):
        return with_range(Row("", "", "", name, "", (f"{peer} --workers 2",)).ratios(cases))

    def memory(runs):
        share = median(runs, "mib") / median(cases["uvicorn --workers 2"], "mib")
        return f"{median(runs, 'mib'):.0f} ({share:.0%})"

    speed = ["Thousand requests a second", "Against uvicorn", "Against granian"]
    return table(
        ["Server", *speed, "MiB (of uvicorn's)"],
        [
            (
                f"`{name}`",
                with_range([run["rate"] / 1000 for run in runs], 1),
                *(against(peer, name) if name[0] == "-" else "" for peer in ("uvicorn", "granian")),
                memory(runs),
            )
            for name, runs in cases.items()
        ],
    )


def tables(results):
    """Each marker of the manual whose suites were all run, with its text."""
    for marker, compared in RATIO_TABLES.items():
        if compared <= set(results):
            yield marker, ratio_table(results, compared)
    for marker, make, suites in [
        ("echo", echo_table, ["echo"]),
        ("shapes", shapes_table, ["shapes"]),
        ("threads", threads_table, ["ping_pong", "tls", "cores"]),
        ("costs", costs_table, ["idle", "scale"]),
        *((suite, fastapi_table, [suite]) for suite in FASTAPI),
    ]:
        if all(suite in results for suite in suites):
            yield marker, make(*(results[suite] for suite in suites))


def publish(results):
    from . import charts  # Only this needs matplotlib.

    for marker, text in tables(results):
        for page in DOCS.glob("*.md"):
            between = f"(<!-- {marker} -->).*?(<!-- end -->)"
            rewritten, count = re.subn(
                between, f"\\1\n\n{text}\n\n\\2", page.read_text(), flags=re.S
            )
            if count:
                page.write_text(rewritten)
                print(f"rewrote {marker} in {page.name}")
    if "echo" in results:
        charts.draw_echo(results["echo"], DOCS / "charts" / "echo.svg")
    if "handler_time" in results:
        charts.draw_second_loop(results["handler_time"], DOCS / "charts" / "second-loop.svg")
