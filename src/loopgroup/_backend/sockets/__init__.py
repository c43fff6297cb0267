"""anyio's streams, listeners and datagram sockets.

A TCP stream sits on a connection, so the turn sends and reads for it. The others make their own
system calls: a batch would drop a passed descriptor, and has nothing to join for one datagram.
"""
