"""What runs in verl's agent and actor workers: agent loops, the loss and the audit."""

AGENT_NAME = "verl_ext_prefix"
"""The loop that wraps a user's own, to give it a prefix."""
