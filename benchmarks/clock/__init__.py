"""A model of a cluster, on whose clock verl's own trainer runs."""
