"""The algorithms, each with its own networks, and the losses that they share."""
