"""Runs verl's real trainer for the tests, and records what happens inside it."""
