"""Finding the callbacks inside a callback."""

from stable_baselines3.common.callbacks import BaseCallback


def callbacks_in(callback: BaseCallback) -> list[BaseCallback]:
    """List a callback and all that it holds at any depth, in any attribute or in a list there, each once."""
    found = [callback]
    for parent in found:  # The list grows as the loop goes.
        for value in vars(parent).values():
            candidates = value if isinstance(value, list | tuple) else [value]
            for child in candidates:
                if isinstance(child, BaseCallback) and not any(child is each for each in found):
                    found.append(child)
    return found
