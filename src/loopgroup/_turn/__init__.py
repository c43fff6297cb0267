"""One turn of a loop: callbacks, I/O, timers and jobs."""
