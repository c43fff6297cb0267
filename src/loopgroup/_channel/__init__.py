"""The socket state machine, and the pipeline and streams on top of it."""
