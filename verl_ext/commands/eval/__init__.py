"""``verl-ext eval``: scores a model through verl's own validation."""
