"""Process-level services: the allocator, signals, progress output and the command line."""
