"""Run mypy and pyright on the examples, the manual's code and expectations.py.

Unannotated functions are checked too, and need no annotations: what they do with the values
that loopgroup gives them has to be right all the same.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

MYPY = ["--config-file=", "--check-untyped-defs", "--warn-unused-ignores"]
# Both come from `seen = set()`, which is clear enough to a reader.
MYPY += ["--disable-error-code=var-annotated", "--disable-error-code=has-type"]
PYRIGHT = {
    "typeCheckingMode": "standard",
    "reportUnnecessaryTypeIgnoreComment": "error",
    "reportPossiblyUnboundVariable": "none",  # It takes any `async with` to swallow exceptions.
}


def gather(folder):
    for source in [HERE / "expectations.py", *(ROOT / "examples").glob("*.py")]:
        shutil.copy(source, folder)
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text()
        for number, block in enumerate(re.finditer(r"^```python\n(.*?)^```", text, re.S | re.M)):
            padding = "\n" * text.count("\n", 0, block.start(1))  # So that lines are the page's.
            (folder / f"{page.stem}_md_{number}.py").write_text(padding + block[1])


def main():
    with tempfile.TemporaryDirectory() as folder:
        gather(Path(folder))
        Path(folder, "pyrightconfig.json").write_text(json.dumps(PYRIGHT))
        commands = [["mypy", *MYPY, "."], ["pyright", "--pythonpath", sys.executable]]
        runs = [subprocess.run([sys.executable, "-m", *each], cwd=folder) for each in commands]
    return any(run.returncode for run in runs)


if __name__ == "__main__":
    sys.exit(main())
