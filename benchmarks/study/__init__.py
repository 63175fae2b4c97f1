"""The comparison of HSL with its baselines that docs/results.md reports."""
