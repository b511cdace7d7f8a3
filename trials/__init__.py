"""Running and judging one trial or probe."""
