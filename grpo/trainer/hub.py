"""Uploads a saved model to the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from grpo.runtime.errors import RunError, brief


def upload(folder: Path, name: str, private: bool | None, token: str | None, **commit: Any) -> tuple[str, str]:
    """Returns the repository's whole id, and the commit's address."""
    api = HfApi(os.environ.get("HF_ENDPOINT"), token)
    try:
        repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        return repo_id, api.upload_folder(repo_id=repo_id, folder_path=folder, **commit).commit_url
    except Exception as error:  # the Hub's errors and its HTTP client's share no base
        raise RunError(f"Cannot push to {name}. The model is safe in {folder}. {brief(error)}") from None
