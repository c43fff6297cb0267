"""One socket: its states, reading, writing, TLS and closing. Channels and transports sit on it."""
