"""Benchmarks beside TRL. Run them from the repository's root; docs/benchmarks.md gives the method."""
