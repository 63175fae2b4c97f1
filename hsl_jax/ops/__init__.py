"""Numerical primitives, and every formulation that depends on the hardware."""
