"""Measures which skills a trained policy uses, and what each one does."""
