"""Uploading a student. Only what its manifest lists goes up: never checkpoints, logs or paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.evaluation.sheets import SHEET_FILE
from lcm_toolkit.export.card import OWN_NAME
from lcm_toolkit.files import read_text, read_versioned_json, write_text
from lcm_toolkit.inference.manifest import FORMAT_VERSION, MANIFEST_FILE


def reserve_repository(name: str, public: bool) -> str:
    """Find out before training, not after, whether the upload can work. Returns the full id."""
    with _explained(name):
        api = HfApi()
        repo_id = api.create_repo(name, private=not public, exist_ok=True).repo_id
        if not public and not api.model_info(repo_id).private:
            raise ToolkitError(f"{repo_id} exists and is public; add --hub-public to upload to it.")
    return repo_id


def push(folder: Path, repo_id: str) -> str:
    listed = read_versioned_json(folder / MANIFEST_FILE, FORMAT_VERSION)["files"]
    if (card := folder / "README.md").exists() and OWN_NAME in (text := read_text(card)):
        write_text(card, text.replace(OWN_NAME, repo_id))
    with _explained(repo_id):
        api = HfApi()
        api.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            allow_patterns=[*listed, MANIFEST_FILE, "README.md", SHEET_FILE],
            commit_message="Upload a few-step student",
        )
    return f"{api.endpoint}/{repo_id}"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ToolkitError:
        raise
    except HFValidationError as error:
        raise ToolkitError(f"--push-to-hub takes owner/name, not {name}.") from error
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        raise ToolkitError(
            f"Cannot write to {name} on the Hub ({first_line(error)}); check the connection and "
            "`hf auth login`, then repeat the command."
        ) from error
