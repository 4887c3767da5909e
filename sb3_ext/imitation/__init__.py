"""Learning from experts and from logged actions."""
