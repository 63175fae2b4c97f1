"""The code that runs inside workers, one module per simulator. None of it may load JAX."""
