"""The compiled parts, all optional: without a compiler, the Python source runs as it is.

A module with a .pxd file beside it is compiled by Cython from its own .py source. Set
LOOPGROUP_INTERPRETED=1 to skip those, so that an editable install follows your edits.
"""

import os
import shlex
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # The annotations are for mypy; the .pxd files are for Cython.
    "auto_pickle": False,
    "freethreading_compatible": True,
}


def extension(source: Path) -> Extension:
    name = ".".join(source.relative_to("src").with_suffix("").parts)
    # Some Pythons pass on their own link-time optimisation, which compiles each module twice.
    flags = ["-g0", "-O2", "-fno-lto", "-fno-plt", *shlex.split(os.environ.get("CFLAGS", ""))]
    return Extension(name, [source.as_posix()], optional=True, extra_compile_args=flags)


SELECTORS = Path("src/loopgroup/_selectors")
epoll = extension(SELECTORS / "_epoll.c")
epoll.sources = sorted(path.as_posix() for path in SELECTORS.glob("*.c"))
epoll.depends = sorted(path.as_posix() for path in SELECTORS.glob("*.h"))  # Also for the sdist.
epoll.extra_compile_args.append("-fvisibility=hidden")
native = [epoll] if sys.platform == "linux" else []
hot = [extension(pxd.with_suffix(".py")) for pxd in sorted(Path("src").rglob("*.pxd"))]
if os.environ.get("LOOPGROUP_INTERPRETED"):
    hot = []


class BuildAllOrNone(build_ext):
    """The hot modules share C types, so one that is compiled cannot use one that is not."""

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        translated = cythonize(
            hot,
            build_dir=self.build_temp,
            include_path=["src"],
            compiler_directives=DIRECTIVES,
            quiet=True,
            cache="CYTHON_CACHE_DIR" in os.environ,  # The C is the same for every Python.
        )
        for module, translation in zip(hot, translated, strict=True):
            module.sources = translation.sources
        super().build_extensions()
        built = [Path(self.get_ext_fullpath(module.name)) for module in hot]
        if not all(path.exists() for path in built):
            for path in built:
                path.unlink(missing_ok=True)


setup(ext_modules=native + hot, cmdclass={"build_ext": BuildAllOrNone})
