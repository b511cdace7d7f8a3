"""Choosing the next trial: beliefs, the Optuna sampler and stopping."""
