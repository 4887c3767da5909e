"""Writing a model in a form that runs without torch."""
