"""What a job is checked for before a model loads, at its start and by ``verl-ext check``."""
