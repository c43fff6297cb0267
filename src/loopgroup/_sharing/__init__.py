"""What any loop, host or thread may share."""
