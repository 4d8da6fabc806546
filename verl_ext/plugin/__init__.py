"""Everything that knows verl's private names on a cluster."""
