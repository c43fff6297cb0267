import subprocess
import sys
from pathlib import Path

LINT = Path(__file__).parents[1] / "lint/private_names.py"

MODULE = """
import _thread, asyncio, os
import trio._core  # Refused.
from _signal import getsignal  # Refused.
from asyncio import _get_running_loop  # Refused.
from concurrent.futures import Future
from . import _compat
from .other import _helper  # Refused.

class Ours(Future[int]):
    def __init__(self, other):
        self._mine = other._mine
        self._state = 0  # Refused.
        print(self._result)  # Refused.
        other._theirs = 0  # Refused.
        getattr(other, "_runner", None)  # Refused.
        hasattr(other, "_mine") or os._exit(1)

    def _invoke_callbacks(self):  # Refused.
        asyncio._set_running_loop(None)  # Refused.
"""


def test_private_names_of_others_are_refused_outside_compat(tmp_path):
    (tmp_path / "_compat").mkdir()
    for name in ("module.py", "_compat/module.py"):
        (tmp_path / name).write_text(MODULE)
    run = subprocess.run([sys.executable, LINT, tmp_path], capture_output=True, text=True)
    assert run.returncode == 1
    assert [line.partition(": ")[0] for line in run.stdout.splitlines()] == [
        f"{tmp_path}/module.py:{number}"
        for number, line in enumerate(MODULE.splitlines(), 1)
        if line.endswith("# Refused.")
    ]
