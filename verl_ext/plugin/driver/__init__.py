"""What runs in verl's trainer process: its overrides, the row store and checkpoints."""
