"""Uploads a saved model to the Hugging Face Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from grpo.runtime.errors import RunError, UserError, brief


def check_access(name: str, private: bool | None) -> None:
    """Makes the repository, as the upload would, and asks whether this token may write to it."""
    api = HfApi(os.environ.get("HF_ENDPOINT"))
    with _refusal(name):
        api.auth_check(api.create_repo(name, private=private, exist_ok=True).repo_id, write=True)


def check_login(name: str) -> None:
    """As much of `check_access` as can be done without making anything."""
    with _refusal(name):
        HfApi(os.environ.get("HF_ENDPOINT")).whoami()


@contextmanager
def _refusal(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(
            f"push_to_hub: the Hub would refuse the push to {name}. "
            f"Check hub_model_id, and that HF_TOKEN or `hf auth login` gives write access. {brief(error)}"
        ) from None


def upload(folder: Path, name: str, private: bool | None, token: str | None, **commit: Any) -> tuple[str, str]:
    """Returns the repository's whole id, and the commit's address."""
    api = HfApi(os.environ.get("HF_ENDPOINT"), token)
    try:
        repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        return repo_id, api.upload_folder(repo_id=repo_id, folder_path=folder, **commit).commit_url
    except Exception as error:  # the Hub's errors and its HTTP client's share no base
        raise RunError(f"Cannot push to {name}. The model is safe in {folder}. {brief(error)}") from None
