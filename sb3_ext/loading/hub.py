"""Downloading models from the Hugging Face Hub, and uploading them.

The endpoint, the token and the cache are those that ``huggingface_hub`` is set up with. That library is an optional
extra, so it is imported only when it is needed.
"""

import hashlib
import os
import posixpath
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from sb3_ext.loading import separate_statistics
from sb3_ext.saving.archive import Source
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils import extras

# The name under which this package uploads a model.
MODEL = "model.zip"
# Files that the zoo uploads beside a model.
_ZOO_STATISTICS = "vec_normalize.pkl"
_ZOO_METRICS = "train_eval_metrics.zip"


def _library() -> ModuleType:
    """Import ``huggingface_hub``, or say which extra to install."""
    extras.require("hub", "The Hugging Face Hub", "huggingface_hub")
    import huggingface_hub

    return huggingface_hub


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    """Turn any failure into an ``OSError``. The client's own errors vary with its version and its HTTP library."""
    try:
        yield
    except Exception as error:
        raise OSError(f"Could not {action}: {error}") from error


def repo_id(text: str) -> str:
    """Return ``owner/repo``, given that or ``hf://[models/]owner/repo``. This works without the extra."""
    match = re.fullmatch(r"(?:hf://(?:models/)?)?(\w[\w.-]*/\w[\w.-]*)", text, re.ASCII)
    if not match:
        raise ValueError(f"{text!r} must be a repository's name, as in owner/repo")
    return match[1]


# ---- Downloading


def local_path(source: Source) -> Source:
    """Download an ``hf://`` address and return the file's path. Return any other source as it is."""
    if isinstance(source, str) and source.startswith("hf://"):
        return download(source)
    return source


def download(source: str) -> str:
    """Download the model at ``hf://owner/repo[@revision][/file]``, and return the path of a file to load.

    For a model from the zoo, that file also holds the normalisation statistics.
    """
    try:
        uri = _library().parse_hf_uri(source)
        if uri.type != "model":
            raise ValueError(f"It names a {uri.type}.")
    except ValueError as error:
        raise ValueError(f"{source!r} must be hf://owner/repo[@revision][/file.zip]. {error}") from None
    repo = uri.id
    revision = uri.revision
    name = uri.path_in_repo
    api = _library().HfApi()

    if not name:
        try:
            with _reporting(f"open {source}"):
                files = api.list_repo_files(repo, revision=revision)
        except OSError:
            for name in _usual_names(repo):
                cached = _look_up_in_cache(repo, name, revision)
                if isinstance(cached, str):
                    warnings.warn(f"Could not reach {source}, so the copy downloaded earlier is used.", stacklevel=4)
                    return _with_statistics(cached, repo, name, revision)
            raise
        name = _choose_model(source, repo, files)

    with _reporting(f"download {source}"):
        path = api.hf_hub_download(repo, name, revision=revision)
    return _with_statistics(path, repo, name, revision)


def _usual_names(repo: str) -> list[str]:
    """List the names that this package and the zoo give a repository's model."""
    _, _, repo_name = repo.partition("/")
    return [MODEL, f"{repo_name}.zip"]


def _choose_model(source: str, repo: str, files: list[str]) -> str:
    """Pick the model among a repository's files: the one with a usual name, or else the only zip file."""
    for name in _usual_names(repo):
        if name in files:
            return name
    models = [name for name in files if name.endswith(".zip") and name != _ZOO_METRICS]
    if not models:
        raise FileNotFoundError(f"{source} holds no model: it has no .zip file")
    if len(models) > 1:
        raise ValueError(f"{source} holds several models: {models[:20]}. Name one: {source.rstrip('/')}/{models[0]}")
    return models[0]


def _look_up_in_cache(repo: str, name: str, revision: str | None) -> object:
    """Return the cached file's path, None if nothing is known of it, or a marker if the repository lacks it."""
    return _library().try_to_load_from_cache(repo, name, revision=revision)


def _with_statistics(path: str, repo: str, name: str, revision: str | None) -> str:
    """Return the path of a copy of SB3's model with the statistics that lie beside it, or ``path`` if there are none.

    :param path: The downloaded model.
    :param name: The model's path in the repository.
    """
    if not zipfile.is_zipfile(path):
        return path  # Opening it will report the damage.
    with ModelFile(path) as file:
        if not file.is_from_sb3:
            return path

    library = _library()
    statistics_name = posixpath.join(posixpath.dirname(name), _ZOO_STATISTICS)
    with _reporting(f"download {statistics_name} from {repo}, or learn that it has none"):
        try:
            statistics = library.HfApi().hf_hub_download(repo, statistics_name, revision=revision)
        except library.errors.RemoteEntryNotFoundError:
            return path
        except library.errors.LocalEntryNotFoundError:
            # The Hub is out of reach. Go on only if the cache knows that the repository has no statistics.
            if _look_up_in_cache(repo, statistics_name, revision) is None:
                raise
            return path

    subfolder = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]  # One for each revision and file.
    folder = library.cached_assets_path("sb3_ext", repo, subfolder)
    return separate_statistics.join(path, statistics, folder / Path(path).name)


# ---- Uploading


def files_in(repo: str, public: bool, names: Collection[str]) -> dict[str, Path]:
    """Download those of ``names`` that an upload to ``repo`` would replace, and return their local paths by name.

    :param public: Whether the upload is to be public. An existing repository has to agree.
    """
    api = _library().HfApi()
    with _reporting(f"upload to {repo}"):
        if not api.repo_exists(repo):
            return {}
        _check_visibility(repo, public)
        present = [name for name in api.list_repo_files(repo) if name in names]
        return {name: Path(api.hf_hub_download(repo, name)) for name in present}


def _check_visibility(repo: str, public: bool) -> None:
    """Raise if the repository's visibility differs. Changing it would publish or hide more than this upload."""
    is_private = _library().HfApi().model_info(repo).private
    if not is_private and not public:
        raise ValueError("it exists and is public. Pass --public to publish the model")
    if is_private and public:
        raise ValueError("it exists and is private. Make it public on the Hub, or leave out --public")


def upload(folder: str | os.PathLike, repo: str, public: bool, replaces: list[str]) -> str:
    """Commit a folder's files, creating the repository if need be, and return the repository's address.

    :param replaces: Files that an earlier upload may have left. They are deleted unless the folder has them.
    """
    api = _library().HfApi()
    with _reporting(f"upload to {repo}"):
        url = api.create_repo(repo, private=not public, exist_ok=True)
        _check_visibility(repo, public)
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload a model", delete_patterns=replaces)
    return str(url)
