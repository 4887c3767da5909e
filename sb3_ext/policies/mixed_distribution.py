"""An on-policy actor's distribution over actions that have both choices and amounts.

Such an action is one flat vector, as ``MixedActions`` lays it out. Where the vector has a choice's options, the actor's
outputs are the logits of a categorical distribution. Everywhere else they are the means of a Gaussian. The parts are
drawn independently, so their log-probabilities and entropies add up.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import nn
from torch.distributions import Categorical, Normal


class MixedDistribution(DiagGaussianDistribution):
    """Categorical choices beside Gaussian amounts. It extends SB3's Gaussian so that SB3's policy builds it alike.

    :param action_dim: The length of a flat action.
    :param choice_spans: The start and the end of each choice's options in a flat action.
    """

    distribution: list[Categorical | Normal]  # type: ignore[assignment]  # One for each span.

    def __init__(self, action_dim: int, choice_spans: Sequence[tuple[int, int]]):
        super().__init__(action_dim)
        self.choice_spans = tuple((start, end) for start, end in choice_spans)
        borders = sorted({0, action_dim, *(border for span in choice_spans for border in span)})
        self.spans = tuple(pairwise(borders))  # Those of the amounts too.

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        """Build the actor's last layer, and a log standard deviation for each entry of an amount."""
        n_amounts = self.action_dim - sum(end - start for start, end in self.choice_spans)
        return nn.Linear(latent_dim, self.action_dim), nn.Parameter(th.full((n_amounts,), float(log_std_init)))

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> "MixedDistribution":
        """Set the distribution from the actor's outputs ``(B, action_dim)``."""
        self.distribution = []
        n_amounts = 0
        for start, end in self.spans:
            outputs = mean_actions[:, start:end]
            if (start, end) in self.choice_spans:
                self.distribution.append(Categorical(logits=outputs))
            else:
                std = log_std[n_amounts : n_amounts + end - start].exp()
                self.distribution.append(Normal(outputs, std))
                n_amounts += end - start
        return self

    def _pieces(self, actions: th.Tensor) -> Iterator[tuple[Categorical | Normal, th.Tensor]]:
        """Yield each span's distribution, with its columns of ``actions``."""
        for part, (start, end) in zip(self.distribution, self.spans, strict=True):
            yield part, actions[:, start:end]

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        """Give the log-probability of each flat action, ``(B,)``."""
        terms = []
        for part, values in self._pieces(actions):
            if isinstance(part, Categorical):
                terms.append(part.log_prob(values.argmax(dim=1)))
            else:
                terms.append(part.log_prob(values).sum(dim=1))
        return th.stack(terms).sum(dim=0)

    def entropy(self) -> th.Tensor:
        """Give the entropy for each observation, ``(B,)``."""
        terms = [part.entropy().reshape(part.batch_shape[0], -1).sum(dim=1) for part in self.distribution]
        return th.stack(terms).sum(dim=0)

    def sample(self) -> th.Tensor:
        """Draw flat actions."""
        pieces = []
        for part in self.distribution:
            if isinstance(part, Categorical):
                pieces.append(marked_option(part.sample(), part.logits.shape[1]))
            else:
                pieces.append(part.rsample())
        return th.cat(pieces, dim=1)

    def mode(self) -> th.Tensor:
        """Give the likeliest flat actions."""
        pieces = []
        for part in self.distribution:
            if isinstance(part, Categorical):
                pieces.append(marked_option(part.logits.argmax(dim=1), part.logits.shape[1]))
            else:
                pieces.append(part.mean)
        return th.cat(pieces, dim=1)


def marked_option(chosen: th.Tensor, n_options: int) -> th.Tensor:
    """Give the chosen option 1 and the others -1. ``(B,) -> (B, n_options)``."""
    is_chosen = chosen[:, None] == th.arange(n_options, device=chosen.device)
    return 2 * is_chosen.float() - 1
