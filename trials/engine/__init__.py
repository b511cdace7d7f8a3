"""The built-in GRPO engine, on megatron-core."""
