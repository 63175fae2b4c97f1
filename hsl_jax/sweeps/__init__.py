"""Sweeps: their expansion into runs, vmapped grids and launchers."""
