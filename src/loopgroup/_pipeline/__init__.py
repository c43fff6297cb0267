"""Handlers, their contexts and timers, and the way that events take through them."""
