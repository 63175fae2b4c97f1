"""Flax modules that several algorithms share. They contain no training logic."""
