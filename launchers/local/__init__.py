"""Ranks as processes on this machine."""
