"""``verl-ext demo``: a tiny model trained through verl on a CPU."""
