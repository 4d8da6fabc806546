"""What tests/gpu needs besides the rest of the harness."""
