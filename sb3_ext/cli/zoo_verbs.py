"""Runs rl_zoo3's own scripts, with this package's ids."""

from sb3_ext import zoo
from sb3_ext.cli import zoo_flags

_PLOTS = ("plot_train", "all_plots", "plot_from_file")
_VIDEOS = ("record_video", "record_training")


def run(verb: str, arguments: list[str]) -> None:
    zoo._require(*(("seaborn", "scipy") if verb in _PLOTS else ("moviepy",) if verb in _VIDEOS else ()))
    zoo.register()
    from sb3_ext.zoo import patches

    script, parse = (f"plots.{verb}", zoo_flags.parse_for_plots) if verb in _PLOTS else (verb, zoo_flags.parse)
    patches.run_script(script, arguments, parse, zoo._IDS)
