"""What ``verl-ext scan`` makes of a stock run's dumps: counts, and a step under each choice."""
