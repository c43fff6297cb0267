"""Broadcasts to 20 members on one loop, made from that loop or from another.

Run as `broadcast.py own|other`, it answers as common.answer(). The rate is for each CPU second
of the whole process, and every byte is read back.
"""

import socket
import sys
import time

from common import answer

import loopgroup

MEMBERS = 20
MESSAGE = bytes(12)
BURST = 1000


def main(place):
    members, pairs = loopgroup.ChannelGroup(), [socket.socketpair() for _ in range(MEMBERS)]

    def publish():
        assert sum(members.broadcast(MESSAGE) for _ in range(BURST)) == BURST * MEMBERS

    def rate(seconds):
        bursts, deadline, began = 0, time.perf_counter() + seconds, time.process_time()
        while time.perf_counter() < deadline:
            group.loops[place == "other"].submit(publish).result()
            for _, theirs in pairs:
                assert theirs.recv(BURST * len(MESSAGE), socket.MSG_WAITALL) == BURST * MESSAGE
            bursts += 1
        return {"rate": bursts * BURST / (time.process_time() - began)}

    with loopgroup.EventLoopGroup(2) as group:
        for ours, _ in pairs:
            members.add(group.submit(group.loops[0].register, ours).result())
        answer(rate)


if __name__ == "__main__":
    main(*sys.argv[1:])
