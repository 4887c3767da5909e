"""The zoo's evaluations during training."""

import numpy as np

OUTER_LIMIT = "env_wrapper: [gymnasium.wrappers.TimeLimit: {max_episode_steps: 3}]"


def test_a_wrapper_may_end_episodes_outside_the_monitor(train):
    run = train(flags="-n 10 --eval-freq 5 --eval-episodes 2", entry=OUTER_LIMIT)
    with np.load(run / "evaluations.npz") as evaluations:
        assert evaluations["results"].tolist() == evaluations["ep_lengths"].tolist() == [[3, 3], [3, 3]]
