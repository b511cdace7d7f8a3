"""Frozen values, and the protocols that lower layers receive as arguments."""
