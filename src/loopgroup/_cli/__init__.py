"""The `loopgroup` command."""
