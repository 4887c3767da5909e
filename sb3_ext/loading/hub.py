"""The Hugging Face Hub. Its endpoint, token and cache are those that ``huggingface_hub`` is set up with."""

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
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils import extras

MODEL = "model.zip"
_ZOO_STATISTICS = "vec_normalize.pkl"


def _library() -> ModuleType:
    extras.require("hub", "The Hugging Face Hub", "huggingface_hub")
    import huggingface_hub

    return huggingface_hub


def repo_id(text: str) -> str:
    """``owner/repo``, from that or from ``hf://[models/]owner/repo``. An export names one without the hub extra."""
    if not (match := re.fullmatch(r"(?:hf://(?:models/)?)?(\w[\w.-]*/\w[\w.-]*)", text, re.ASCII)):
        raise ValueError(f"{text!r} must be a repository's name, as in owner/repo")
    return match[1]


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    """The client's errors depend on its version and its HTTP library, and many are not an ``OSError``."""
    try:
        yield
    except Exception as error:
        raise OSError(f"Could not {action}: {error}") from error


def download(source: str) -> str:
    """The local path of the model in ``hf://owner/repo[@revision][/file]``, with its statistics in it."""
    try:
        uri = _library().parse_hf_uri(source)
        if uri.type != "model":
            raise ValueError(f"It names a {uri.type}.")
    except ValueError as error:
        raise ValueError(f"{source!r} must be hf://owner/repo[@revision][/file.zip]. {error}") from None
    api, repo, revision, name = _library().HfApi(), uri.id, uri.revision, uri.path_in_repo
    if not name:
        usual = [MODEL, f"{repo.partition('/')[2]}.zip"]  # Ours, and the zoo's.
        try:
            with _reporting(f"open {source}"):
                files = api.list_repo_files(repo, revision=revision)
        except OSError:
            if not (name := next((file for file in usual if isinstance(_cached(repo, file, revision), str)), "")):
                raise
            warnings.warn(f"Could not reach {source}, so the copy downloaded earlier is used.", stacklevel=4)
            return _with_statistics(str(_cached(repo, name, revision)), repo, name, revision)
        name = next((file for file in usual if file in files), None) or _only_model(source, files)
    with _reporting(f"download {source}"):
        path = api.hf_hub_download(repo, name, revision=revision)
    return _with_statistics(path, repo, name, revision)


def _cached(repo: str, name: str, revision: str | None) -> object:
    """A path; None if nothing is known of the file; or another object if the repository is known to lack it."""
    return _library().try_to_load_from_cache(repo, name, revision=revision)


def _with_statistics(path: str, repo: str, name: str, revision: str | None) -> str:
    """The zoo uploads an SB3 model's statistics as a file of their own."""
    if not zipfile.is_zipfile(path):
        return path  # Opening it will say so.
    with ModelFile(path) as file:
        if not file.is_stock:
            return path
    name = posixpath.join(posixpath.dirname(name), _ZOO_STATISTICS)
    with _reporting(f"download {name} from {repo}, or learn that it has none"):
        try:
            statistics = _library().HfApi().hf_hub_download(repo, name, revision=revision)
        except _library().errors.RemoteEntryNotFoundError:
            return path
        except _library().errors.LocalEntryNotFoundError:  # Out of reach.
            if _cached(repo, name, revision) is None:
                raise
            return path
    folder = _library().cached_assets_path("sb3_ext", repo, hashlib.sha256(os.fsencode(path)).hexdigest()[:16])
    return separate_statistics.join(path, statistics, folder / Path(path).name)


def _only_model(source: str, files: list[str]) -> str:
    models = [file for file in files if file.endswith(".zip") and file != "train_eval_metrics.zip"]
    if not models:
        raise FileNotFoundError(f"{source} holds no model: it has no .zip file")
    if len(models) > 1:
        raise ValueError(f"{source} holds several models: {models[:20]}. Name one: {source.rstrip('/')}/{models[0]}")
    return models[0]


def files_in(repo: str, public: bool, names: Collection[str]) -> dict[str, Path]:
    """Copies of those ``names`` that a repository to upload to holds already."""
    api = _library().HfApi()
    with _reporting(f"upload to {repo}"):
        if not api.repo_exists(repo):
            return {}
        _check_visibility(repo, public)
        return {name: Path(api.hf_hub_download(repo, name)) for name in api.list_repo_files(repo) if name in names}


def _check_visibility(repo: str, public: bool) -> None:
    """It is never changed: that would publish or hide more than this upload."""
    is_private = _library().HfApi().model_info(repo).private
    if not (is_private or public):
        raise ValueError("it exists and is public. Pass --public to publish the model")
    if is_private and public:
        raise ValueError("it exists and is private. Make it public on the Hub, or leave out --public")


def upload(folder: str | os.PathLike, repo: str, public: bool, replaces: list[str]) -> str:
    """Commit a folder's files, creating the repository if need be, and return its address.

    :param replaces: Files that an earlier upload may have left, to delete unless the folder has them.
    """
    api = _library().HfApi()
    with _reporting(f"upload to {repo}"):
        url = api.create_repo(repo, private=not public, exist_ok=True)
        _check_visibility(repo, public)
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload a model", delete_patterns=replaces)
    return str(url)
