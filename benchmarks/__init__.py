"""Speed and memory of the engine beside its peers. Run `python -m benchmarks`."""
