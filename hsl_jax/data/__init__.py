"""Stored trajectories, replay, and the batches that losses see."""
