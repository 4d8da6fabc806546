"""A run's folder: what is saved there, whether a job may resume from it, rotation and export."""
