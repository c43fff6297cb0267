"""Listening, accepting and connecting."""
