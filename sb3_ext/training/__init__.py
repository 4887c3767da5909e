"""The trainers, which do a model's learning, and their parts. Private.

An algorithm class holds SB3's signatures, attributes and hooks, and hands the work to a trainer. Neither the trainer
nor its parts know the model: each gets what it needs as arguments.

Start with ``off_policy.py``, whose ``learn`` is the whole loop. ``base.py`` has what every trainer shares.
``on_policy.py``, ``sac.py`` and ``offline.py`` have the other ways to train. The parts are:

- ``behaviour.py`` chooses actions, and ``warm_up.py`` decides how long they are random.
- ``collector.py`` steps the environments, and ``driver.py`` calls SB3's callbacks around those steps.
- ``backend.py`` holds the update rule, and ``update_log.py`` what its updates report.
- ``history.py`` keeps the finished episodes, and ``generators.py`` the random generators.
- ``views.py`` makes a trainer's attributes appear on the model, under SB3's names.
"""
