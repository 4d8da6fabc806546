"""What a step costs, and what ``+ext=auto`` makes of that."""
