"""Uploading a student. Only what its manifest lists goes up: never checkpoints, logs or paths."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile

from lcm_toolkit.console import say
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.evaluation.sheets import SHEET_FILE
from lcm_toolkit.export.card import CARD_FILE, with_name
from lcm_toolkit.files import read_text, sha256
from lcm_toolkit.inference.manifest import MANIFEST_FILE, folder_manifest
from lcm_toolkit.loaders.repository import hub_reason
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.pipelines.few_step import SHARED_CODE

# What an upload may hold, before there is a manifest to say.
USUAL_FILES = (
    MANIFEST_FILE,
    SHEET_FILE,
    LORA_FILE,
    "model_index.json",
    "pipeline.py",
    *SHARED_CODE,
)
MODEL_SUFFIXES = (
    *(".safetensors", ".bin", ".ckpt", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"),
    "config.json",
)


class Upload:
    """A run's folder and its repository, as they stand now. Only the run's own files are replaced.

    Those are known by content: `known` has the digests of all that it has written or uploaded.
    """

    def __init__(self, folder: Path, name: str, public: bool, known: Collection[str]) -> None:
        self.folder, self.api = folder, HfApi()
        with _explained(name):
            self.repo_id = self.api.create_repo(name, private=not public, exist_ok=True).repo_id
            info = self.api.model_info(self.repo_id)
            if not (public or info.private):
                raise ToolkitError(
                    f"{self.repo_id} exists and is public; add --hub-public to upload to it."
                )
            self.commit = info.sha
            tree = self.api.list_repo_tree(self.repo_id, recursive=True, revision=self.commit)
            self.present = {file.path: file for file in tree if isinstance(file, RepoFile)}
            self.listed = [*folder_manifest(folder).get("files", []), MANIFEST_FILE]
            touched = self.present.keys() & {*self.listed, *USUAL_FILES, CARD_FILE}
            digests = {name: self._digest(name) for name in touched}
        self.own = {
            name: digest
            for name, digest in digests.items()
            if digest in known or ((folder / name).is_file() and sha256(folder / name) == digest)
        }
        others = touched - {CARD_FILE}
        if MANIFEST_FILE not in self.own:
            others |= {name for name in self.present if name.endswith(MODEL_SUFFIXES)}
        if others := others - self.own.keys():
            raise ToolkitError(
                f"{self.repo_id} holds {max(others, key=lambda x: self.present[x].size)}, which "
                "this run did not upload; give --push-to-hub another name, or delete that there."
            )

    def _fetched(self, name: str) -> Path:
        return Path(self.api.hf_hub_download(self.repo_id, name, revision=self.commit))

    def _digest(self, name: str) -> str:
        lfs = self.present[name].lfs  # any other file is small
        return lfs.sha256 if lfs else sha256(self._fetched(name))

    def contents(self) -> dict[str, Path | bytes]:
        names = [*self.listed, *[SHEET_FILE] * (self.folder / SHEET_FILE).is_file()]
        files: dict[str, Path | bytes] = {name: self.folder / name for name in names}
        card = with_name(read_text(self.folder / CARD_FILE), self.repo_id)
        if CARD_FILE in self.present and CARD_FILE not in self.own:
            with _explained(self.repo_id):
                theirs, ours = ModelCard.load(self._fetched(CARD_FILE)), ModelCard(card)
            if theirs.text.strip():
                say(f"The {CARD_FILE} of {self.repo_id} was written elsewhere, and stays.")
                return files
            for name, value in theirs.data.to_dict().items():  # the Hub's form writes a licence
                ours.data[name] = value
            card = str(ours)
        return files | {CARD_FILE: card.encode()}

    def push(self, files: dict[str, Path | bytes]) -> str:
        stale = self.own.keys() - files.keys()
        with _explained(self.repo_id):
            self.api.create_commit(
                self.repo_id,
                [
                    *(CommitOperationAdd(*x) for x in files.items()),
                    *map(CommitOperationDelete, stale),
                ],
                commit_message="Upload a few-step student",
                parent_commit=self.commit,  # fails if anyone has pushed since the check
            )
        return f"{self.api.endpoint}/{self.repo_id}"


def digest_of(content: Path | bytes) -> str:
    return sha256(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()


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
            f"Cannot write to {name} on the Hub ({hub_reason(error)}); check the connection and "
            "`hf auth login`, then repeat the command."
        ) from error
