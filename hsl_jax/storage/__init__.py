"""The files of a run directory: config, metrics, summary and checkpoints."""
