"""A signal at each line of each call that the main thread can make."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("kind", "handler"),
    [("threads", "raise"), ("threads", "shutdown"), ("asyncio", "raise"), ("trio", "raise")],
)
@pytest.mark.timeout(180)
def test_it_is_handled_once_and_the_block_ends(kind, handler):
    programs = Path(__file__).with_name("interrupted_programs.py")
    finished = subprocess.run(
        [sys.executable, programs, kind, handler], capture_output=True, text=True
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert int(finished.stdout) > 400
