"""Each public method of handles, transports and channels, called from other threads.

`racing_threads.py` does the work, under an allocator that makes a use after free fatal.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("subject", ["handles", "transports", "channels"])
def test_no_call_from_another_thread_corrupts_memory(subject, selector):
    program = Path(__file__).with_name("racing_threads.py")
    finished = subprocess.run(
        [sys.executable, "-X", "faulthandler", program, subject, selector],
        env={**os.environ, "PYTHONMALLOC": "debug"},
        capture_output=True,
        text=True,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert int(finished.stdout) > 1000
