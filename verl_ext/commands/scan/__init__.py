"""What ``verl-ext scan`` makes of a stock run's dumps: counts, a step under each choice, and a prompt memory."""
