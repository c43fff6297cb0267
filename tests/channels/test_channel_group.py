import pytest
from channel_support import BIG, in_thread, read_exactly, read_to_eof, settle
from support import parked, tcp_pair, until

from loopgroup import ChannelGroup, DeadlockError

pytestmark = pytest.mark.anyio


async def test_broadcast_and_close_reach_every_loop(group):
    members, peers = ChannelGroup(), []
    for _ in range(4):
        ours, theirs = tcp_pair()
        peers.append(theirs)
        last = await group.register(ours)
        members.add(last)
    assert members.broadcast(b"all,") == 4
    assert members.broadcast(b"most", exclude=last) == 3
    await members.close()
    assert len(members) == 0
    ours, theirs = tcp_pair()
    peers.append(theirs)
    members.add(await group.register(ours))
    assert [read_to_eof(peer) for peer in peers] == [b"all,most"] * 3 + [b"all,", b""]
    for peer in peers:
        peer.close()


async def test_blocking_for_the_close_on_a_members_loop_is_refused(loop, ours, theirs):
    members = ChannelGroup()
    members.add(await loop.register(ours))
    members.broadcast(BIG)  # Unread, so the close has to wait.
    closed = members.close()
    with pytest.raises(DeadlockError, match="result"):
        await loop.run(closed.result)
    assert read_to_eof(theirs) == BIG
    await closed


@pytest.mark.parametrize("slow", ["close", "skip"])
async def test_a_slow_member_is_closed_or_skipped(loop, ours, theirs, slow):
    members = ChannelGroup(slow=slow)
    channel = await loop.register(ours)
    members.add(channel)
    assert members.broadcast(BIG) == 1
    await until(lambda: members.broadcast(b"") == 0)
    if slow == "close":
        await channel.close_future
        assert channel not in members
    else:
        assert read_exactly(theirs, len(BIG)) == BIG
        assert members.broadcast(b"again") == 1 and theirs.recv(5) == b"again"


async def test_a_member_is_not_blamed_for_its_busy_loop(loop, ours, theirs):
    members = ChannelGroup(max_backlog=10)
    members.add(await loop.register(ours))
    with parked(loop):
        assert sum(members.broadcast(b"x") for _ in range(100)) == 100
    with in_thread(read_exactly, theirs, 100) as received:
        settle(loop)
    assert received == [b"x" * 100]
