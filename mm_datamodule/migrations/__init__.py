"""Turns what an older release has saved into the form of today, once, as it is loaded."""
