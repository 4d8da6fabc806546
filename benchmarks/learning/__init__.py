"""The learning benchmark. docs/evidence.md has its method and its results."""
