"""``auto_scale``: learning in any units."""
