"""Fail unless the installed loopgroup is compiled throughout. cibuildwheel and nox run this."""

import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

package = Path(find_spec("loopgroup").origin).parent
modules = list(package.rglob("*.pxd"))
assert modules, f"{package} has no .pxd files to say which modules are compiled"
if sys.platform == "linux":
    modules.append(package / "_selectors/_epoll.pyi")
if interpreted := [
    module.relative_to(package).with_suffix("").as_posix()
    for module in sorted(modules)
    if not any(module.with_suffix(suffix).exists() for suffix in EXTENSION_SUFFIXES)
]:
    sys.exit(f"not compiled: {', '.join(interpreted)}")
