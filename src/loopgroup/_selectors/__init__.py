"""System calls for one turn: send, wait, read."""
