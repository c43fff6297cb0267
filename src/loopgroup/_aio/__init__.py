"""The asyncio loop that every event loop owns."""
