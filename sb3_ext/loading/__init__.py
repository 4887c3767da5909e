"""Building a model from our files, SB3's or the Hub's."""
