"""How a call on a channel keeps its place among those that are waiting in the channel's outbox."""

# Each kind of call is a set of these. Numbers, because a flag enum would cost a lookup a write.
FOLLOWS = 1  # Made on the loop, it comes after what other threads have asked.
WAITS_FOR_FILE = 2  # It comes after a file that is passing through the encoders.
STANDS_ALONE = 4  # If it has had to wait, it is not run from inside another call or event.
KEEPS_JOBS_PLACE = 8  # Made by a job, it counts as asked when that job was submitted.
IS_MESSAGE = 16  # Its argument is copied if it has to wait, and counts towards the limits.
STOPS_INPUT = 32  # Nothing is delivered while it waits on the loop.

CALL = 0
STEP = STANDS_ALONE  # An inbound event, or a move.
ENCODED = IS_MESSAGE  # What an encoder passes on, which may be a part of the file.
OUTPUT = FOLLOWS | WAITS_FOR_FILE
SEND = OUTPUT | IS_MESSAGE
FLUSH = OUTPUT | KEEPS_JOBS_PLACE
WRITE = FLUSH | IS_MESSAGE
START_TLS = OUTPUT | STANDS_ALONE
CLOSE = FOLLOWS | STOPS_INPUT
