"""Results crossing threads: hosts, waiters and futures."""
