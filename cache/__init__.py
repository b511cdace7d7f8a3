"""Fingerprints, and the database of studies and plans."""
