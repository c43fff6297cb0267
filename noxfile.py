"""Every check. Plain `nox` runs the linters, and the tests on the Python that runs it."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.10.14"
nox.options.sessions = ["lint", "tests"]
nox.options.error_on_missing_interpreters = True
nox.options.download_python = "never"

RELEASES = ["6c265fd", "9804b78"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"]
BEST_SELECTOR = "epoll" if sys.platform == "linux" else "portable"
IN_PROCESS = "--ignore-glob=*/test_process*.py"
CHECK_WHEEL = Path("tests/check_wheel.py").absolute()
PROJECT = nox.project.load_toml("pyproject.toml")
# The releases of anyio that get our backend, oldest first. A newer one tests only the fallback.
CHOICE = Path("src/loopgroup/_backend/choice.py").read_text()
ANYIOS = [f"anyio=={release}.*" for release in re.findall(r'"(\d+\.\d+)"', CHOICE)]
SANITIZERS = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
# Older compilers only warn of these. GCC 14 and later refuse them.
NEWER_ERRORS = ["implicit-function-declaration", "incompatible-pointer-types", "int-conversion"]

scratch = tempfile.TemporaryDirectory()
# CI names a folder, to share builds between its two runs of nox.
BUILDS = os.environ.get("LOOPGROUP_BUILDS", scratch.name)


def requirements(*groups):
    return nox.project.dependency_groups(PROJECT, *groups)


def build(session, flavour="compiled", **environment):
    """Make the sdist, and from it the wheel: once a run for each Python and flavour."""
    abi = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"
    folder = Path(BUILDS, flavour + session.run("python", "-c", abi, silent=True).strip())
    if not folder.exists():
        session.install("build")
        installer = "uv" if session.venv_backend == "uv" else "pip"
        command = ["python", "-m", "build", "--installer", installer, "--outdir", folder]
        session.run(*command, env=environment, silent=True)
    return next(folder.glob("*.whl")), next(folder.glob("*.tar.gz"))


def install(session, *others):
    session.install(str(build(session)[0]), ANYIOS[-1], *others)
    if "CI" in os.environ:  # Anyone else may lack a compiler.
        session.run("python", CHECK_WHEEL)


def run_loop_tests(session, *pins):
    """Interpreted, for what differs in asyncio, ssl or a dependency: compiling adds nothing."""
    wheel, _ = build(session, "interpreted", LOOPGROUP_INTERPRETED="1")
    session.install(str(wheel), *pins, *requirements("test"))
    folders = ["tests/executor", "tests/channels", "tests/backend", "tests/sharing", "tests/tools"]
    run_tests(session, *folders, IN_PROCESS, f"--selector={BEST_SELECTOR}")


def has_commit(name):
    return not subprocess.run(["git", "cat-file", "-e", name], capture_output=True).returncode


def run_tests(session, *arguments, **options):
    """What follows `--` on the command line replaces `arguments`."""
    session.run(
        "pytest", "-q", "-n", "auto", "--dist=worksteal", *(session.posargs or arguments), **options
    )


@nox.session
def lint(session):
    """ruff on all code; on the source, strict mypy, the order of imports, and private names."""
    session.install(*PROJECT["project"]["dependencies"], *requirements("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache", "--no-logo", env={"PYTHONPATH": "src"})
    session.run("python", "lint/private_names.py")
    session.run("python", "lint/compiled_classes.py")


@nox.session
def api(session):
    """Nothing that a release exported has gone or changed. Needs the git history."""
    if not all(map(has_commit, RELEASES)):
        session.run("git", "fetch", "--unshallow", external=True, success_codes=range(256))
    if not all(map(has_commit, RELEASES)):
        session.skip(f"this copy lacks one of the commits {RELEASES}: run it in a full clone")
    session.install("griffe")
    for release in RELEASES:
        session.run("python", "lint/public_api.py", release)


@nox.session
def coverage(session):
    """Branch coverage of the source, interpreted, with the tests' subprocesses."""
    interpreted = {"LOOPGROUP_INTERPRETED": "1"}
    session.install("-e", ".", "coverage>=7.10", ANYIOS[-1], *requirements("test"), env=interpreted)
    data = {"COVERAGE_FILE": str(Path(session.create_tmp(), "coverage").absolute())}
    session.run("coverage", "erase", env=data)
    try:
        command = ["coverage", "run", "-m", "pytest", "-q", "-n", "auto"]
        session.run(*command, *session.posargs, env=data)
    finally:
        session.run("coverage", "combine", "-q", env=data)
        session.run("coverage", "report", env=data)


@nox.session
def types(session):
    """mypy and pyright on the examples and the manual's code, against the installed wheel."""
    install(session, *requirements("test", "types"))
    no_update_check = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    session.run("python", "tests/type_checks/check.py", env=no_update_check)


@nox.session
def tests(session):
    """The tests, on every host and selector."""
    install(session, *requirements("test"))
    run_tests(session)


@nox.session(python=PYTHONS)
def matrix(session):
    """The same on each supported Python."""
    tests(session)


@nox.session(python=PYTHONS)
def interpreted(session):
    """The tests of loops and channels on each supported Python, without the wait to compile.

    The Pythons take turns at the releases of anyio that get our backend.
    """
    run_loop_tests(session, ANYIOS[PYTHONS.index(session.python) % len(ANYIOS)])


@nox.session(python=PYTHONS[0])
def oldest(session):
    """The oldest dependencies that we declare, with the hot modules interpreted."""
    pins = [each.replace(">=", "==") for each in PROJECT["project"]["dependencies"]]
    run_loop_tests(session, *pins)


@nox.session
def sanitizers(session):
    """Sockets and turns under AddressSanitizer and UndefinedBehaviorSanitizer. Needs gcc.

    This build cannot be shared, so it is also the one that tries our oldest Cython.
    """
    oldest = Path(session.create_tmp(), "oldest.txt").absolute()
    oldest.write_text(
        "\n".join(PROJECT["build-system"]["requires"]).replace("cython>=", "cython==")
    )
    session.env.update(PIP_CONSTRAINT=str(oldest), UV_CONSTRAINT=str(oldest))
    flags = " ".join([SANITIZERS, *(f"-Werror={name}" for name in NEWER_ERRORS)])
    wheel, _ = build(session, "sanitized", CC="gcc", CFLAGS=flags, LDFLAGS=SANITIZERS)
    session.install(str(wheel), ANYIOS[-1], *requirements("test"))
    session.run("python", CHECK_WHEEL)
    runtime = session.run("gcc", "-print-file-name=libasan.so", silent=True, external=True)
    environment = {
        "LD_PRELOAD": runtime.strip(),
        "PYTHONMALLOC": "malloc",
        # CPython leaks at exit by design; tests/test_native.py looks for leaks of ours.
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=4",
    }
    folders = ["tests/channels", "tests/backend", "tests/test_native.py"]
    folders += ["tests/executor/test_turn.py", "tests/executor/test_model.py"]
    folders.append("tests/test_ring.py")  # With the newer system calls, and without.
    run_tests(session, *folders, "--host=asyncio", "--selector=epoll", env=environment)


@nox.session(venv_backend="venv")
def packaging(session):
    """The demo runs outside the checkout: from a wheel, an sdist with no compiler, and git."""
    wheel, sdist = build(session)
    checkout = Path.cwd().as_uri()
    session.chdir(BUILDS)
    session.install(str(wheel))
    for source, environment, selector in [
        (wheel, {}, BEST_SELECTOR),
        (sdist, {"CC": "false"}, "portable"),
        (f"git+{checkout}", {"LOOPGROUP_INTERPRETED": "1"}, BEST_SELECTOR),
    ]:
        options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
        session.install(*options, str(source), env=environment)
        if f"the {selector} selector" not in session.run("loopgroup", "demo", silent=True):
            session.error(f"{source} does not run on the {selector} selector")
        session.run("python", CHECK_WHEEL, success_codes=[0 if source == wheel else 1], silent=True)

    # A compiler that works, but not on the code that Cython writes.
    command = ["pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir", sdist]
    environment = {"CFLAGS": "-O0 -DCYTHON_INLINE=@"}
    output = session.run(*command, env=environment, success_codes=[1], silent=True)
    if "loopgroup did not compile" not in output:
        session.error(f"a module's failure to compile is not explained:\n{output}")


@nox.session(python="3.14")
def platforms(session):
    """The native selector compiles for Arm and musl, and loses nothing by old headers.

    Needs x86-64, micromamba, and Debian's gcc-aarch64-linux-gnu and musl-tools.
    """
    folder = Path(session.create_tmp()).absolute()
    where = "import sysconfig; print(sysconfig.get_path('include'))"
    include = session.run("python", "-c", where, silent=True).strip()
    sources = sorted(Path("src/loopgroup/_selectors").glob("*.c"))
    flags = ["-shared", "-fPIC", "-O2", "-Wall", "-Werror", "-isystem", include]
    for compiler in ["aarch64-linux-gnu-gcc", "musl-gcc"]:
        session.run(compiler, *flags, *sources, "-o", folder / f"{compiler}.so", external=True)

    # The headers of manylinux_2_28, which wheels are built with.
    create = ["micromamba", "create", "-q", "-y", "-p", folder / "old", "-c", "conda-forge"]
    session.run(*create, "sysroot_linux-64=2.28", external=True, silent=True)
    headers = folder / "old/x86_64-conda-linux-gnu/sysroot/usr/include"
    old = f"-nostdinc -isystem {headers} -iwithprefix include"  # The last is the compiler's own.
    wheel, _ = build(session, "old-headers", LOOPGROUP_INTERPRETED="1", CFLAGS=old)
    session.install(str(wheel), *requirements("test"))
    run_tests(session, "tests/test_ring.py", "tests/test_native_sandboxes.py")


@nox.session
def anyio_suite(session):
    """anyio's own tests pass on our loop wherever they do on the stock one, and on our streams."""
    install(session, *requirements("anyio-suite"))
    session.run("python", "compat/anyio_suite.py", *session.posargs)
    session.run("python", "compat/memory_streams.py")


@nox.session
def cpython_suite(session):
    """The same for CPython's asyncio tests. The interpreter needs its `test` package."""
    install(session)
    session.run("python", "compat/cpython_suite.py", *session.posargs)


@nox.session
def library_suites(session):
    """The same for aiohttp, aiosmtpd, httpcore, httpx and websockets. Needs Debian's apt-get."""
    install(session, *requirements("library-suites"))
    session.run("python", "compat/library_suites.py", *session.posargs)


@nox.session
def libraries(session):
    """Popular libraries, unchanged, on two loops. Needs redis-server."""
    install(session, *requirements("libraries"))
    session.run("pytest", "-q", "compat/libraries", *session.posargs)


@nox.session
def apps(session):
    """Apps on popular frameworks, in each mode; gunicorn; HTTP/2. Needs PostgreSQL and Redis."""
    install(session, *requirements("apps"))
    session.run("pytest", "-q", "-n", "2", "compat/apps", *session.posargs)


@nox.session(python="3.14t")
def apps_free_threaded(session):
    """The apps that keep sessions in memory, with no flags, on free-threaded Python."""
    install(session, *requirements("session-apps"))
    session.run("pytest", "-q", "compat/apps/test_sessions.py", *session.posargs)


@nox.session(python=["3.14t", "3.15"])
def soak(session):
    """10,000 disturbed connections for 30 seconds, or `-- --seconds 600`."""
    install(session, "psutil")
    session.run("python", "soak/server.py", *session.posargs)


@nox.session(python="3.14")
def bench(session):
    """The comparisons. Needs cc and python3.14t; Netty, and wrk with PostgreSQL, if present."""
    install(session, *requirements("bench"))
    free = Path(session.create_tmp(), "free-threaded")
    interpreter = shutil.which("python3.14t") or session.error("put python3.14t on the PATH")
    session.run(interpreter, "-m", "venv", "--clear", free, external=True)
    peers = [*requirements("peers"), "aiohttp", "multiloop", "tonio", ANYIOS[-1]]
    session.run(free / "bin/pip", "install", "-q", ".", *peers, external=True)
    free_threaded = f"--free-threaded={free / 'bin/python'}"
    session.run("python", "-m", "benchmarks", free_threaded, *session.posargs)


@nox.session
def docs(session):
    """The manual, as a site in site/."""
    session.install(*requirements("docs"))
    session.run("mkdocs", "build", "--strict")
