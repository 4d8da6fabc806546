"""``verl-ext report``: what runs cost, and whether an arm learned sooner."""
