"""The Hugging Face Hub. Its endpoint, token and cache are those that ``huggingface_hub`` is set up with."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MODEL = "model.zip"


def _library() -> Any:
    try:
        import huggingface_hub
    except ImportError:
        raise ImportError("This needs the hub extra. In a checkout of sb3_ext, run: pip install '.[hub]'") from None
    return huggingface_hub


def client() -> Any:
    return _library().HfApi()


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
    """The local path of the model in ``hf://owner/repo[@revision][/file]``. Nothing else is fetched."""
    try:
        uri = _library().parse_hf_uri(source)
        if uri.type != "model":
            raise ValueError(f"It names a {uri.type}.")
    except ValueError as error:
        raise ValueError(f"{source!r} must be hf://owner/repo[@revision][/file.zip]. {error}") from None
    api, repo, revision, name = client(), uri.id, uri.revision, uri.path_in_repo
    if not name:
        usual = [MODEL, f"{repo.partition('/')[2]}.zip"]  # Ours, and the zoo's.
        try:
            with _reporting(f"open {source}"):
                files = api.list_repo_files(repo, revision=revision)
        except OSError:
            for cached in (_library().try_to_load_from_cache(repo, file, revision=revision) for file in usual):
                if isinstance(cached, str):
                    warnings.warn(f"Could not reach {source}, so the copy downloaded earlier is used.", stacklevel=4)
                    return cached
            raise
        name = next((file for file in usual if file in files), None) or _only_model(source, files)
        if name != MODEL and "vec_normalize.pkl" in files:
            warnings.warn(
                f"{source} keeps VecNormalize statistics in vec_normalize.pkl, a pickle, which is not read. "
                "The model plays as published only in an `env` that is wrapped with them.",
                stacklevel=4,
            )
    with _reporting(f"download {source}"):
        return api.hf_hub_download(repo, name, revision=revision)


def _only_model(source: str, files: list[str]) -> str:
    models = [file for file in files if file.endswith(".zip") and file != "train_eval_metrics.zip"]
    if not models:
        raise FileNotFoundError(f"{source} holds no model: it has no .zip file")
    if len(models) > 1:
        raise ValueError(f"{source} holds several models: {models[:20]}. Name one: {source.rstrip('/')}/{models[0]}")
    return models[0]


def upload(folder: str | os.PathLike, repo: str, private: bool, replaces: list[str]) -> str:
    """Commit a folder's files, creating the repository if need be, and return its address.

    :param replaces: Files that an earlier upload may have left, to delete unless the folder has them.
    """
    api = client()
    with _reporting(f"upload to {repo}"):
        url = api.create_repo(repo, private=private or None, exist_ok=True)
        if private and not api.model_info(repo).private:
            raise ValueError("it exists and is public, although a private one was asked for")
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload a model", delete_patterns=replaces)
    return str(url)
