"""Small tools that know nothing of reinforcement learning's algorithms."""
