"""Choosers, threads and the number of loops."""

import collections
import os
import selectors
import subprocess
import sys
import threading

import anyio
import pytest
from support import BACKSTOP, tcp_pair, until

import loopgroup
from loopgroup._group import sizing


@pytest.mark.parametrize("count", [1, 3, 4])
def test_round_robin_is_exact_under_many_threads(make_group, count):
    group = make_group(count)
    assert [group.next().index for _ in range(2 * count)] == [*range(count)] * 2
    picks = [[] for _ in range(6)]

    def pick(mine):
        mine.extend(group.next().index for _ in range(3000))

    threads = [threading.Thread(target=pick, args=[mine]) for mine in picks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    shares = collections.Counter(index for mine in picks for index in mine)
    assert list(shares.values()) == [18000 // count] * count


def test_least_loaded_avoids_busy_loops_and_spreads_ties(make_group):
    with make_group(3, chooser=loopgroup.least_loaded) as group:
        assert {group.next().index for _ in range(3)} == {0, 1, 2}
        sleepers = [group.loops[index].submit(anyio.sleep_forever) for index in (0, 2)]
        assert {group.next().index for _ in range(6)} == {1}
        for sleeper in sleepers:
            sleeper.request_cancel()


@pytest.mark.anyio
async def test_least_loaded_counts_channels(make_group):
    ours, theirs = tcp_pair()
    with theirs:
        async with make_group(2, chooser=loopgroup.least_loaded) as group:
            loop = group.loops[0]
            await loop.register(ours)
            await until(lambda: not loop._turn.jobs.unfinished)  # Only the channel is left.
            assert {group.next().index for _ in range(4)} == {1}


def test_a_chooser_of_ones_own(make_group):
    with make_group(3, chooser=lambda loops: lambda: loops[-1]) as group:
        assert group.submit(loopgroup.current_loop).result(BACKSTOP).index == 2


def test_loop_for_spreads_keys_and_is_the_same_in_every_run():
    program = """
import loopgroup
with loopgroup.EventLoopGroup(4) as group:
    for keys in ([f"host{n}" for n in range(40)], [b"%d" % n for n in range(40)], range(0, 160, 4)):
        print(*(group.loop_for(key).index for key in keys))
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], text=True, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second
    assert [set(line.split()) for line in first.splitlines()] == [set("0123")] * 3


def test_a_thread_starts_at_its_loops_first_work_and_never_otherwise(make_group):
    made = []

    def factory(target, name):
        made.append(threading.Thread(target=target, name=name))
        return made[-1]

    with make_group(3, name="loopgroup-mine", thread_factory=factory) as group:
        assert not made
        assert group.loops[1].submit(threading.current_thread).result(BACKSTOP) is made[0]
        assert [loop.state.name for loop in group.loops] == ["NEW", "RUNNING", "NEW"]
    assert [(thread.name, thread.is_alive()) for thread in made] == [("loopgroup-mine-1", False)]


def test_default_threads_are_daemons(group):
    assert group.submit(threading.current_thread).result(BACKSTOP).daemon


def test_a_thread_that_cannot_start_refuses_that_job_and_is_tried_again(make_group):
    class Unlucky(threading.Thread):
        failures = [RuntimeError("can't start new thread")]  # noqa: RUF012

        def start(self):
            if self.failures:
                raise self.failures.pop()
            super().start()

    with make_group(1, thread_factory=lambda target, name: Unlucky(None, target, name)) as group:
        with pytest.raises(RuntimeError, match="new thread"):
            group.execute(pytest.fail)
        assert group.submit(int).result(BACKSTOP) == 0


def test_loops_already_built_are_closed_when_one_cannot_be():
    made = []

    def run_out():
        if len(made) == 2:
            raise OSError("no more")
        made.append(selectors.DefaultSelector())
        return made[-1]

    with pytest.raises(OSError, match="no more"):
        loopgroup.EventLoopGroup(4, selector=run_out)
    assert [selector.get_map() for selector in made] == [None, None]


@pytest.mark.parametrize(
    ("gil", "quotas", "expected"),
    [
        (True, {}, 2),
        (False, {}, 8),
        (False, {"cpu.max": "max 100000"}, 8),
        (False, {"app/cpu.max": "250000 100000", "app/web/cpu.max": "max 100000"}, 3),
        (False, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (False, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (True, {"cpu.max": "50000 100000"}, 1),
    ],
)
def test_the_default_count_follows_cpus_quota_and_gil(monkeypatch, tmp_path, gil, quotas, expected):
    for name, text in {"membership": "0::/app/web", **quotas}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(sizing, "_CGROUPS", tmp_path)
    monkeypatch.setattr(sizing, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(sizing, "gil_is_on", lambda: gil)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.delenv("LOOPGROUP_LOOPS", raising=False)
    with loopgroup.EventLoopGroup() as group:
        assert len(group.loops) == expected


def test_the_environment_can_set_the_default_count(monkeypatch):
    monkeypatch.setenv("LOOPGROUP_LOOPS", " 5 ")
    with loopgroup.EventLoopGroup() as group:
        assert len(group.loops) == 5
    monkeypatch.setenv("LOOPGROUP_LOOPS", "many")
    with pytest.raises(ValueError, match="LOOPGROUP_LOOPS"):
        loopgroup.EventLoopGroup()
