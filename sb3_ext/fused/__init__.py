"""The CPU backend: the torch path's arithmetic on NumPy views of the same weights, without autograd. Private."""
