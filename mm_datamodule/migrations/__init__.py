"""Turns an older release's checkpoint into today's, once, as it is loaded. No other code knows of older releases."""
