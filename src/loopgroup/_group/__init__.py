"""The group, and structured concurrency across its loops."""
