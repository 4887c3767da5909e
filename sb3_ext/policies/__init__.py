"""Networks, and the heads that give their outputs a meaning."""

from sb3_ext.policies.extractors import A3CCNN, GridCNN, ImpalaCNN
from sb3_ext.policies.heads import Head, Learned

__all__ = ["A3CCNN", "GridCNN", "Head", "ImpalaCNN", "Learned"]
