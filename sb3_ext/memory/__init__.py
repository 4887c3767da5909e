"""``memory``: giving the networks an episode's past."""
