"""Speed and memory benchmarks. See docs/benchmarks.md."""
