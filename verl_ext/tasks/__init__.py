"""Tasks to train on: their data and rewards."""
