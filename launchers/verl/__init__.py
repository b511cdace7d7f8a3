"""verl as a trainer."""
