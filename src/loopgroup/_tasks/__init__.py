"""Cancel scopes, task groups and locks, as anyio defines them."""
