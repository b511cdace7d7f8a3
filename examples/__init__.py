"""The configs that `autotune init` writes."""
