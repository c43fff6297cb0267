"""Every Python example in the README and the docs runs, and every test that they cite exists."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(example, id=f"{page.name}-{number}")
    for page in PAGES
    for number, example in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    )
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, tmp_path):
    is_test = example.startswith("# test_")
    program = tmp_path / ("test_example.py" if is_test else "example.py")
    program.write_text(example)
    command = [sys.executable, *(["-m", "pytest", "-q"] if is_test else []), program]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in run.stderr and "Warning:" not in run.stderr


def test_the_reference_lists_the_public_names_and_no_others():
    table = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs" / "api.md").read_text(), re.M)
    modules = ["codecs", "handlers", "testing", "asgi", "prometheus"]
    paths = ["loopgroup", *(f"loopgroup.{module}" for module in modules)]
    public = {name for path in paths for name in importlib.import_module(path).__all__}
    assert set(re.findall(r"`(\w+)`", " ".join(table))) == public - set(modules)


def test_every_guarantee_cites_a_test_that_exists():
    pages = [(ROOT / "docs" / name).read_text() for name in ("guarantees.md", "tested-promises.md")]
    cited = set(re.findall(r"`(test_\w+)`", "".join(pages)))
    sources = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "compat").rglob("*.py")]
    defined = {name for file in sources for name in re.findall(r"def (test_\w+)", file.read_text())}
    assert cited and cited - defined == set()
