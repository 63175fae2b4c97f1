"""Animations of a trained policy, and figures of its skills. See docs/rendering.md."""
