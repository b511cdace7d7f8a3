"""Applies a stored plan when a Hydra program starts with auto_parallel set."""
