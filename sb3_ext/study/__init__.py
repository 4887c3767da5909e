"""What ``sb3-ext compare`` is made of, described in docs/compare.md. Nothing here is public."""
