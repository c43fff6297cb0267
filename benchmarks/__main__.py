"""Run the suites in interleaved rounds, and report the medians."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from . import report
from .bench import Bench
from .suites import SINGLE_ROUND, SUITES


def measure(cases, rounds):
    samples = {name: [] for name in cases}
    for number in range(rounds):
        # In alternate directions, so that a machine that drifts favours nobody.
        for name in list(cases)[:: -1 if number % 2 else 1]:
            samples[name].append(cases[name]())
    return {
        name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in samples.items()
    }


def main():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default, all")
    parser.add_argument("--free-threaded", required=True, help="a 3.14t with the peers installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="the length of a measurement")
    parser.add_argument("--case", default="", help="run only the cases whose names contain this")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {unknown.pop()}: choose from {', '.join(SUITES)}")

    scratch = Path("build/bench").absolute()
    scratch.mkdir(parents=True, exist_ok=True)
    pythons = {"gil": sys.executable, "free": Path(options.free_threaded).absolute()}
    bench = Bench(pythons, options.seconds, scratch)
    for suite in options.suites or SUITES:
        cases = {name: case for name, case in SUITES[suite](bench).items() if options.case in name}
        medians = measure(cases, 1 if suite in SINGLE_ROUND else options.rounds)
        print(f"\n{suite}")
        for name, figures in medians.items():
            shown = "  ".join(f"{key} {value:,.2f}" for key, value in figures.items() if value)
            print(f"  {name:50} {shown}", flush=True)
        if not options.case:
            (scratch / f"{suite}.json").write_text(json.dumps(medians))

    # The latest run of each suite. No ratio compares figures from two suites.
    results = {path.stem: json.loads(path.read_text()) for path in scratch.glob("*.json")}
    report.show(results)
    if options.publish:
        report.publish(results)


main()
