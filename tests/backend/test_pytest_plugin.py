"""The plugin as a user meets it: through its entry point, in a pytest process of its own."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

FILES = {
    "test_a_bystander": """
import asyncio, threading, anyio, pytest

@pytest.mark.anyio
async def test_bystander(anyio_backend_name, request):
    assert "loop_group" not in request.fixturenames
    assert threading.active_count() == 1
    if anyio_backend_name == "asyncio":
        assert type(asyncio.get_running_loop()) is asyncio.SelectorEventLoop
""",
    "test_b_fixture": """
import asyncio, threading, anyio, pytest

kept = []

def test_tidy(loop_group):
    assert len(loop_group.loops) == 2
    assert loop_group.submit(abs, -1).result() == 1
    assert isinstance(loop_group.submit(int, "x").exception(), ValueError)
    assert loop_group.schedule(99, print).cancel()

@pytest.mark.anyio
async def test_async(loop_group):
    with pytest.raises(ValueError):
        await loop_group.run(int, "x")

@pytest.mark.parametrize("loop_group", [{"loops": 3}], indirect=True)
def test_options(loop_group):
    assert len(loop_group.loops) == 3

def test_running_job(loop_group):
    loop_group.submit(anyio.sleep_forever)

def test_stray_task(loop_group):
    loop_group.submit(lambda: kept.append(asyncio.create_task(asyncio.sleep(99)))).result()

def test_pending_timer(loop_group):
    loop_group.schedule(99, print)

def test_periodic_job_in_mid_run(loop_group):
    running = threading.Event()
    async def tick():
        running.set()
        await anyio.sleep_forever()
    loop_group.schedule_at_fixed_rate(0, 1, tick)
    running.wait()

def test_failed_execute(loop_group):
    loop_group.execute(int, "executed")

def test_dropped_future(loop_group):
    loop_group.submit(int, "dropped")

def test_kept_future(loop_group):
    kept.append(loop_group.submit(int, "kept"))
""",
    "test_c_backend": """
import asyncio, sys, pytest

pytestmark = pytest.mark.anyio

@pytest.fixture(scope="module", params=["asyncio", "loopgroup", "trio"])
def anyio_backend(request):
    return request.param

@pytest.fixture(scope="module")
async def wide(anyio_backend):
    yield

async def test_each_backend(wide, anyio_backend):
    if anyio_backend != "trio":
        assert type(asyncio.get_running_loop()).__module__.startswith(anyio_backend)
""",
    "test_d_held": """
import pytest

pytestmark = pytest.mark.anyio

@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"

@pytest.fixture(scope="module")
async def wide(anyio_backend):
    yield

async def test_holder(wide):
    pass

class TestOther:
    @pytest.fixture(params=["loopgroup", ("loopgroup", {})], ids=["name", "pair"])
    def anyio_backend(self, request):
        return request.param

    async def test_held(self):
        pass
""",
    "test_e_late": """
import asyncio, loopgroup, pytest

@pytest.fixture
def anyio_backend():
    return "loopgroup", {"shutdown_timeout": 5}

@pytest.mark.anyio
async def test_late_work_reaches_the_host():
    host = asyncio.get_running_loop()
    async def late():
        while loopgroup.current_loop().state is loopgroup.LoopState.RUNNING:
            await asyncio.sleep(0.001)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), host))
    loopgroup.current_group().execute(late)
""",
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """For each test above, what pytest held against it. One run serves all, to save time."""
    folder = tmp_path_factory.mktemp("plugin")
    for name, source in FILES.items():
        (folder / f"{name}.py").write_text(source)
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--assert=plain"]
    command += ["-p", "anyio", "-p", "loopgroup", "--junit-xml=report.xml"]
    child = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert child.returncode == pytest.ExitCode.TESTS_FAILED, child.stdout + child.stderr
    return {
        case.get("name"): "".join(problem.get("message") for problem in case)
        for case in ElementTree.parse(folder / "report.xml").iter("testcase")
    }


def named(complaints, test):
    return {name: text for name, text in complaints.items() if name.partition("[")[0] == test}


def test_the_plugin_leaves_other_tests_alone(complaints):
    expected = {"test_bystander[asyncio]": "", "test_bystander[trio]": ""}
    assert named(complaints, "test_bystander") == expected


@pytest.mark.parametrize("test", ["test_tidy", "test_async", "test_options"])
def test_loop_group_passes_a_tidy_test(complaints, test):
    assert set(named(complaints, test).values()) == {""}


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("test_running_job", "work was left running on loopgroup-0"),
        ("test_stray_task", "work was left running on loopgroup-0"),
        ("test_pending_timer", "1 scheduled job(s) were left"),
        ("test_periodic_job_in_mid_run", "1 scheduled job(s) were left"),
    ],
)
def test_loop_group_fails_leftover_work(complaints, test, expected):
    assert expected in complaints[test]


@pytest.mark.parametrize(
    ("test", "error"),
    [
        ("test_failed_execute", "'executed'"),
        ("test_dropped_future", "'dropped'"),
        ("test_kept_future", "'kept'"),
    ],
)
def test_loop_group_fails_an_unseen_error(complaints, test, error):
    assert complaints[test].count("an error went unseen") == 1
    assert error in complaints[test]


def test_the_plugin_registers_the_backend_beside_the_others(complaints):
    assert list(named(complaints, "test_each_backend").values()) == ["", "", ""]


@pytest.mark.parametrize("form", ["name", "pair"])
def test_a_loopgroup_test_never_silently_gets_the_stock_loop(complaints, form):
    assert complaints["test_holder"] == ""
    assert 'would run on "asyncio"' in complaints[f"test_held[{form}]"]


def test_the_host_loop_runs_while_a_tests_group_ends(complaints):
    assert complaints["test_late_work_reaches_the_host"] == ""
