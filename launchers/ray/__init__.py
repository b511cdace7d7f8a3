"""Ranks on the user's Ray cluster."""
