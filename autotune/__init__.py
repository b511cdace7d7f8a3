"""Finds the fastest parallel plan for a GRPO job by timing real steps, and reuses it."""
