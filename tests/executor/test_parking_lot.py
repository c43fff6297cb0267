"""The one list of waiters. It is private, but every wait in the package depends on its order."""

import anyio
import pytest
from support import BACKSTOP, until

from loopgroup._bridge.parking_lot import ParkingLot

pytestmark = pytest.mark.anyio


async def test_it_wakes_so_many_in_the_order_they_came_whichever_thread_they_are_on(group):
    lot = ParkingLot()

    async def park():
        await lot.wait(lot.enter())

    parked = []
    for count in range(1, 6):
        parked.append(group.submit(park))
        await until(lambda count=count: len(lot) == count)
    parked[1].request_cancel()
    await parked[1].wait()
    assert lot.unpark(2) == 2
    await parked[0]
    await parked[2]
    assert [future.done() for future in parked[3:]] == [False, False]
    assert (lot.unpark(9), lot.unpark(), lot.unpark_all()) == (2, 0, 0)


async def test_a_wake_up_that_races_a_cancellation_passes_to_the_next():
    lot = ParkingLot()
    first, second, third = lot.enter(), lot.enter(), lot.enter()
    lot.unpark()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await anyio.lowlevel.cancel_shielded_checkpoint()
        await lot.wait(first)
    assert scope.cancelled_caught
    with anyio.fail_after(BACKSTOP):
        await lot.wait(second)
    assert (len(lot), third.woken) == (1, False)


async def test_waking_all_is_not_passed_on_to_one_who_came_later():
    lot = ParkingLot()
    task, thread = lot.enter(), lot.enter_thread()
    assert lot.unpark_all() == 2
    assert thread.block(BACKSTOP)
    lot.enter()
    lot.leave(task)
    assert len(lot) == 1
