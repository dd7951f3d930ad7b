"""What the model sees of a media item, as tokens and tensors. Start at `items.py`."""
