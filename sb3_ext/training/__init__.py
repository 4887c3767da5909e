"""The trainer and its parts. None holds the model: each gets what it needs as arguments. Private."""
