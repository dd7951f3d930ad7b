"""The plain records that the layers hand to each other."""
