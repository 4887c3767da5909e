"""The updates in plain torch, and the protocol that the fused ones share with them. Private."""
