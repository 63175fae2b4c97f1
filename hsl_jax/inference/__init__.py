"""Loads and evaluates the policies of a stored run."""
