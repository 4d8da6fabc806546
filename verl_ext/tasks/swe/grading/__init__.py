"""Whether an agent's changes solve its task."""
