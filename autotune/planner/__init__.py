"""Pure functions: rules, the plan space, rack layouts, and the memory and time models."""
