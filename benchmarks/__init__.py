"""The comparison with other event loops: `nox -s bench`."""
