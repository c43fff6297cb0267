import subprocess
import sys


def test_the_demo_passes_its_own_checks():
    run = subprocess.run(
        [sys.executable, "-W", "error", "-m", "loopgroup", "demo"], capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert "3200 of 3200 replies" in run.stdout
    assert "loopgroup-3" in run.stdout


def test_the_demo_fails_when_the_echo_is_wrong():
    program = """
from loopgroup._cli import demo

async def garble(stream):
    async for chunk in stream:
        await stream.send(chunk[::-1])

demo._echo = garble
raise SystemExit(demo.run())
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 1
    assert "FAILED echo" in run.stdout
