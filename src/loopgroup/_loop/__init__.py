"""One event loop: its thread, its life and its handle."""
