"""Reads users' data, logs and dumps, and writes files whole or not at all."""
