"""Reading demonstrations and tables."""
