"""What the measured programs share."""

import importlib
import json
import sys
import time


def answer(measure):
    """For each line of input, which is a number of seconds, print a measurement as JSON."""
    for line in sys.stdin:
        print(json.dumps(measure(float(line))), flush=True)


def loop_factory(library):
    if library == "aiofastnet":  # Transports only, so it gets the loop that it recommends.
        return importlib.import_module(library).loop_factory(loop_factory("uvloop"))
    return importlib.import_module(library).new_event_loop


def spin(steps):
    """A fixed amount of Python work. Watching a clock instead would count time spent waiting."""
    total = 0
    for step in range(steps):
        total += step & 7
    return total


def steps_per_microsecond():
    def once():
        began = time.perf_counter()
        for _ in range(20):
            spin(5000)
        return 0.1 / (time.perf_counter() - began)

    return max(once() for _ in range(30))


if __name__ == "__main__":
    print(steps_per_microsecond())
