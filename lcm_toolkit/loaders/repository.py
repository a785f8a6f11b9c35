"""A Hub repository at one commit: listed before anything large is fetched, and usable offline."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Literal

from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    IncompleteSnapshotError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import RepoFile

from lcm_toolkit.errors import ToolkitError, first_line

NOUNS = {"model": "model", "dataset": "data set"}


class Repository:
    def __init__(
        self,
        name: str,
        kind: Literal["model", "dataset"],
        small: Sequence[str],
        revision: str | None = None,
    ) -> None:
        """Files that match `small` are fetched at once, unless the Hub is out of reach."""
        self.name, self.kind = name, kind
        with self._explained():
            try:
                folder = snapshot_download(
                    name, repo_type=kind, revision=revision, allow_patterns=list(small)
                )
            except IncompleteSnapshotError as error:
                folder = error.snapshot_path
        self.folder = Path(folder)
        self.commit = self.folder.name

    @cached_property
    def files(self) -> dict[str, RepoFile | None]:
        """The Hub's paged listing, which the download keeps; without one, what the cache holds."""
        try:
            tree = get_cached_repo_tree(self.name, repo_type=self.kind, revision=self.commit)
        except CachedRepoTreeNotFoundError:
            held = filter(Path.is_file, self.folder.rglob("*"))
            return dict.fromkeys(file.relative_to(self.folder).as_posix() for file in held)
        return {file.path: file for file in tree}

    def is_cached(self, name: str) -> bool:
        """Under this commit or, most likely the same, under an earlier one."""
        entry, copies = self.files[name], self.folder.parent.glob(f"*/{glob.escape(name)}")
        return any(x.is_file() and (not entry or x.stat().st_size == entry.size) for x in copies)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            patterns = None if len(names) == len(self.files) else list(map(glob.escape, missing))
            with self._explained():
                snapshot_download(
                    self.name, repo_type=self.kind, revision=self.commit, allow_patterns=patterns
                )
        return [self.folder / name for name in names]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError as error:
            raise ToolkitError(
                f"{self.name} is gated: accept its terms on the Hub, then run `hf auth login`."
            ) from error
        except RevisionNotFoundError as error:
            raise ToolkitError(f"{self.name} has no revision of that name.") from error
        except (RepositoryNotFoundError, HFValidationError) as error:
            raise ToolkitError(
                f"{self.name} is neither a folder nor a Hub {NOUNS[self.kind]} "
                "that you can read (`hf auth login` opens private ones)."
            ) from error
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            raise ToolkitError(
                f"{self.name} is not a folder, and the Hub did not supply it: {hub_reason(error)}."
            ) from error


def hub_reason(error: BaseException) -> str:
    for cause in (error, error.__cause__):
        is_http = isinstance(cause, HfHubHTTPError)
        if is_http and cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:  # type: ignore[union-attr]
            return "you have reached its rate limit; wait a few minutes, or raise it by logging in"
    return first_line(error)
