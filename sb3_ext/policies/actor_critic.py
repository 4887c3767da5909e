"""The policies of A2C and A3C. They are SB3's, except that ``load`` runs no code from a file."""

from stable_baselines3.common import policies as sb3_policies

from sb3_ext.policies.base import LoadsAsData


class ActorCriticPolicy(LoadsAsData, sb3_policies.ActorCriticPolicy):
    """For vectors."""


class ActorCriticCnnPolicy(LoadsAsData, sb3_policies.ActorCriticCnnPolicy):
    """For images."""


class MultiInputActorCriticPolicy(LoadsAsData, sb3_policies.MultiInputActorCriticPolicy):
    """For ``Dict`` observations."""
