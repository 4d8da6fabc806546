"""Where an agent's commands run, and the limits on them."""
