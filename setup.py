"""The compiled parts. Without a compiler, the Python source runs as it is.

A module with a .pxd file beside it is compiled by Cython from its own .py source. Set
LOOPGROUP_INTERPRETED=1 to skip those, so that an editable install follows your edits.
"""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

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
    return Extension(name, [source.as_posix()], extra_compile_args=flags)


SELECTORS = Path("src/loopgroup/_selectors")
epoll = extension(SELECTORS / "_epoll.c")
epoll.sources = sorted(path.as_posix() for path in SELECTORS.glob("*.c"))
epoll.depends = sorted(path.as_posix() for path in SELECTORS.glob("*.h"))  # Also for the sdist.
epoll.extra_compile_args.append("-fvisibility=hidden")
native = [epoll] if sys.platform == "linux" else []
hot = [extension(pxd.with_suffix(".py")) for pxd in sorted(Path("src").rglob("*.pxd"))]
wanted = native if os.environ.get("LOOPGROUP_INTERPRETED") else native + hot


class BuildAllOrNone(build_ext):
    """With a compiler that works, any failure fails the build.

    pip hides a build's warnings, so nobody would learn why their install is slow. Nor can the
    hot modules be compiled in part, since they share C types.
    """

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        if self.extensions and not self.has_compiler():
            self.warn("no C compiler, or no Python.h: loopgroup will run as plain Python")
            self.extensions = []
        for module in native + hot:
            if module not in self.extensions:  # An earlier build's would be packed with this one.
                Path(self.get_ext_fullpath(module.name)).unlink(missing_ok=True)
        self.translate([module for module in hot if module in self.extensions])
        try:
            super().build_extensions()
        except CCompilerError as error:
            raise CompileError(
                f"{error}\nloopgroup did not compile. To install it as plain Python, which is "
                "slower, set LOOPGROUP_INTERPRETED=1, or CC=false to omit the native selector too."
            ) from error

    def has_compiler(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <Python.h>\n")
            try:
                objects = self.compiler.compile([str(source)], output_dir=folder)
                self.compiler.link_shared_object(objects, "probe.so", output_dir=folder)
            except CCompilerError:
                return False
        return True

    def translate(self, modules: list[Extension]) -> None:
        translated = cythonize(
            modules,
            build_dir=self.build_temp,
            include_path=["src"],
            compiler_directives=DIRECTIVES,
            quiet=True,
            cache="CYTHON_CACHE_DIR" in os.environ,  # The C is the same for every Python.
        )
        for module, translation in zip(modules, translated, strict=True):
            module.sources = translation.sources


setup(ext_modules=wanted, cmdclass={"build_ext": BuildAllOrNone})
