"""The two charts."""

import matplotlib
from matplotlib.figure import Figure

from .rows import BASELINE, median
from .suites import HANDLER_MICROSECONDS

OURS, THEIRS = "#1f6fb2", "#9aa3ab"
matplotlib.rcParams.update(
    {
        "svg.fonttype": "none",
        "svg.hashsalt": "loopgroup",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def draw_echo(suite, path):
    cases = {name: runs for name, runs in suite.items() if not name.endswith(BASELINE)}
    rates = dict(sorted((median(runs) / 1000, name) for name, runs in cases.items()))
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    colours = [OURS if "loopgroup" in name else THEIRS for name in rates.values()]
    axes.bar_label(axes.barh(list(rates.values()), list(rates), color=colours), fmt=" %.0f")
    axes.set(title="Echo on one thread: 64 connections, 1 KiB", xlabel="thousand messages a second")
    _save(figure, path)


def draw_second_loop(suite, path):
    gains = {us: median(suite[f"{us} 2"]) / median(suite[f"{us} 1"]) for us in HANDLER_MICROSECONDS}
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color=THEIRS, linestyle="--")
    axes.plot(list(gains), list(gains.values()), color=OURS, marker="o")
    axes.set(
        title="What a second loop gains with the GIL on",
        xlabel="Python work for each message, µs",
        ylabel="two loops / one loop",
        ylim=(0, 2.1),
    )
    _save(figure, path)


def _save(figure, path):
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
