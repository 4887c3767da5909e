"""The parts that a model is made of. None holds the model: each gets what it needs as arguments. Private."""
