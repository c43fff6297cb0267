"""The socket state machine, and the pipeline and streams on top of it."""

import sys

from .._socket import sockets, states

# The names by which the released tests, which must still pass, import these.
sys.modules.update({f"{__name__}.sockets": sockets, f"{__name__}.states": states})
