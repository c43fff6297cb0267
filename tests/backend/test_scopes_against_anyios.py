"""Random programs raise and catch the same under our backend as under anyio's own."""

import asyncio
import concurrent.futures
import contextlib
import random

import pytest
import reference_anyio
from random_programs import generate, run
from support import needs_our_backend

pytestmark = needs_our_backend

ORDERS = 200  # Of anyio's sets, in one of which it must do as ours did.


@pytest.fixture(autouse=True)
def expected_logs(logs):
    yield
    logs.take("failed as its start() was cancelled")


def assert_anyio_agrees(seed, ours):
    for order in range(ORDERS):
        with reference_anyio.in_use(order):
            theirs = run(generate(seed))
        if theirs == ours:
            return
    assert ours == theirs, f"seed {seed}"


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_each_block_ends_as_under_anyios_own(first):
    for seed in range(first, first + 250):
        assert_anyio_agrees(seed, run(generate(seed)))


def test_it_makes_no_difference_which_backend_made_a_scope_or_task_group():
    async def made(kind):
        return kind()

    chance = random.Random(0)
    with (
        concurrent.futures.ThreadPoolExecutor(1) as thread,
        contextlib.closing(asyncio.SelectorEventLoop()) as stock,
    ):

        def make(kind):
            if chance.random() < 0.5:
                return kind()
            return thread.submit(stock.run_until_complete, made(kind)).result()

        for seed in range(200):
            assert run(generate(seed), make) == run(generate(seed)), f"seed {seed}"
