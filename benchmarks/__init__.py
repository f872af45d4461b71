"""Benchmarks beside peers. `python -m benchmarks` rewrites the tables of docs/performance.md."""
