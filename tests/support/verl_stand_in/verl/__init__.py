"""Stands in for verl: the same keys and metrics, with no training."""
