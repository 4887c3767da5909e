"""What sb3_ext/zoo/patches.py assumes of rl_zoo3. A failure here names what a new version of the zoo has moved."""

import ast
import graphlib
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import sb3_ext

pytest.importorskip("rl_zoo3")

ROOT = Path(sb3_ext.__file__).parent
SOURCES = [*ROOT.glob("zoo/*.py"), *ROOT.glob("cli/*.py")]
PRIVATE_STEPS = re.findall(r"(\w+) = _calls\(", (ROOT / "zoo/patches.py").read_text())
RELIED_ON = {
    "rl_zoo3.exp_manager": [
        *(f"self.{name}(" for name in PRIVATE_STEPS),
        "self._eval_env_kwargs_args = eval_env_kwargs",
        "eval(hyperparams[",
    ],
    "rl_zoo3.utils": ["import glob\n", "glob.glob(os.path.join(log_path, ", "eval(value)"],
    "rl_zoo3.train": ["parser.parse_args()", "= ExperimentManager(\n        args,\n        args.algo,"],
    "rl_zoo3.enjoy": [
        "parser.parse_args()",
        "from rl_zoo3 import ALGOS, create_test_env, get_saved_hyperparams",
        "yaml.load(f, Loader=yaml.UnsafeLoader)",
        "from rl_zoo3.utils import StoreDict, get_model_path",
        "ALGOS[algo].load(",
    ],
    "rl_zoo3.record_video": [
        "parser.parse_args()",
        "from rl_zoo3.utils import ALGOS, StoreDict, create_test_env, get_model_path, get_saved_hyperparams",
        "yaml.load(f, Loader=yaml.UnsafeLoader)",
        "ALGOS[algo].load(",
    ],
    "rl_zoo3.record_training": ["parser.parse_args()", 'subprocess.call(["python", "-m", "rl_zoo3.record_video"'],
    "rl_zoo3.plots.plot_from_file": ["import pickle\n", "pickle.load(file_handler)"],
    "stable_baselines3.common.save_util": ["cloudpickle.loads(", "= pickle.load(file)", "= json_to_data(json_data, "],
    "stable_baselines3.common.vec_env.vec_normalize": ["= pickle.load(file_handler)"],
    "stable_baselines3.common.monitor": ["from glob import glob\n"],
}


@pytest.mark.parametrize("module", RELIED_ON)
def test_the_zoo_still_has_what_is_patched(module):
    source = Path(find_spec(module).origin).read_text()
    assert [text for text in RELIED_ON[module] if text not in source] == [], f"{module} has moved: see zoo/patches.py"


def test_no_other_module_patches_the_zoo_or_uses_its_private_names():
    source = Path(find_spec("rl_zoo3.exp_manager").origin).read_text()
    private = "|".join(set(re.findall(r"self\.(_[a-z]\w+)", source)))
    assert PRIVATE_STEPS and [path.name for path in SOURCES if "unittest" in path.read_text()] == []
    assert [path.name for path in SOURCES if re.search(rf"\b({private})\b|setattr", path.read_text())] == ["patches.py"]


def test_imports_point_one_way():
    names = {f"sb3_ext.{path.parent.name}.{path.stem}".removesuffix(".__init__"): path for path in SOURCES}
    graph = {
        name: {
            f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in names else node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for name, path in names.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= names.keys()  # A circle raises CycleError.


def test_a_verb_leaves_the_zoo_as_it_found_it(cli, train):
    import rl_zoo3

    train(flags="-n 2")
    before = dict(vars(rl_zoo3.utils))
    cli("enjoy --algo c51 --no-render -n 1")
    assert vars(rl_zoo3.utils) == before and rl_zoo3.ALGOS is before["ALGOS"]
