"""Measure loopgroup against its peers in interleaved rounds."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from . import report
from .bench import Bench
from .rows import BASELINE, ROWS
from .suites import MOST_ROUNDS, SUITES


def parse_arguments():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    choices = [*SUITES, *(row.name for row in ROWS)]
    parser.add_argument("names", nargs="*", help=f"suites or rows: {', '.join(choices)}")
    parser.add_argument("--free-threaded", help="a 3.14t with loopgroup and the peers installed")
    parser.add_argument("--baseline", help="a Python with another loopgroup, to measure beside it")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=0.03, help="the length of a measurement")
    parser.add_argument("--publish", action="store_true", help="rewrite the manual's figures")
    options = parser.parse_args()
    if unknown := set(options.names) - set(choices):
        parser.error(f"no suite or row {unknown.pop()}: choose from {', '.join(choices)}")
    return options


def choose_cases(suite, rows, is_whole, bench, baseline):
    cases = SUITES[suite](bench)
    if not is_whole:
        needed = {name for row in rows for name in (row.ours, *row.theirs)}
        cases = {name: case for name, case in cases.items() if name in needed}
    if baseline is not None:
        earlier = SUITES[suite](baseline)
        cases |= {row.ours + BASELINE: earlier[row.ours] for row in rows if row.ours in earlier}
    return {name: case for name, case in cases.items() if case.func.__self__.can_run(case)}


def measure(cases, rounds):
    runs = {name: [] for name in cases}
    with contextlib.ExitStack() as stack:
        measures = {name: stack.enter_context(case()) for name, case in cases.items()}
        for number in range(rounds):
            # In alternate directions, so that a machine that drifts favours nobody.
            for name in list(cases)[:: -1 if number % 2 else 1]:
                runs[name].append(measures[name]())
    return runs


def main():
    options = parse_arguments()
    names = options.names or list(SUITES)
    scratch = Path("build/bench").absolute()
    scratch.mkdir(parents=True, exist_ok=True)
    bench = Bench({"gil": sys.executable, "free": options.free_threaded}, options.seconds, scratch)
    baseline = options.baseline and bench.on({"gil": options.baseline})

    results, whole_suites = {}, {}
    for suite in SUITES:
        rows = [row for row in ROWS if row.suite == suite and (suite in names or row.name in names)]
        if cases := choose_cases(suite, rows, suite in names, bench, baseline):
            results[suite] = measure(cases, min(options.rounds, MOST_ROUNDS.get(suite, 1000)))
            report.show_cases(suite, results[suite])
            if suite in names:
                whole_suites[suite] = results[suite]
                (scratch / f"{suite}.json").write_text(json.dumps(results[suite]))
    report.show_rows([row for row in ROWS if row.suite in names or row.name in names], results)
    if options.publish:
        report.publish(whole_suites)


main()
