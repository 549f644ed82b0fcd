"""Scripts that measure the library. Run one as `python -m benchmarks.NAME`."""
