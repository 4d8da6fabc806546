"""``verl-ext eval``, ``report`` and ``scan``."""
