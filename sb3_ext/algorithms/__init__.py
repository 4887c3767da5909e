"""The algorithm classes. Import them from ``sb3_ext``.

A class here holds SB3's signatures, attributes and hooks. Its trainer (``sb3_ext.training``) runs the loop, and its
update rule (``sb3_ext.rules``) has the mathematics. Start with ``dqn.py``, and read up through its bases:

    Algorithm (base.py)                    made of with_settings.py, with_runs.py and with_files.py
    |-- the on-policy base (on_policy.py)  a2c.py
    `-- OffPolicyAssembly (assembly.py)    builds the trainer and the networks from the settings
        `-- OffPolicyHooks (hooks.py)      SB3's hooks around the stages of training
            `-- OffPolicy (off_policy.py)  the public options and methods
                |-- DiscreteAlgorithm (discrete.py)      dqn.py, c51.py, qrdqn.py
                `-- ContinuousAlgorithm (continuous.py)  naf.py
                    `-- WithCritics (critics.py)         ddpg.py, td3.py, sac.py

``presets.py`` fits the settings of ``auto`` to an environment. ``twins.py`` and ``parallel_training.py`` let code that
was written for SB3's classes work with these.
"""
