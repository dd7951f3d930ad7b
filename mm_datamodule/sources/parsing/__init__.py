"""Turning a stored row into a Conversation. Start at `rows.py`."""
