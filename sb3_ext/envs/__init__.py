"""Everything between the user's environment and a model: spaces, vector environments and action masks.

Start with ``vec_envs.py``, whose ``as_vec_env`` turns any environment into the SB3 ``VecEnv`` that a model steps. On
the way, ``flattening.py`` simplifies nested observations, and ``gymnasium_vector.py`` adapts Gymnasium's vector
environments. ``actions.py`` converts actions between the environment, the replay buffer and the networks, and
``observations.py`` handles batches that may be dicts. ``masking.py`` reads which actions are allowed.
"""
