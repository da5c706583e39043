"""Fetching from the Hugging Face Hub, and pushing to it."""

import os
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TypedDict, Unpack

from huggingface_hub import CommitOperationAdd, HfApi, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from sidevocab.errors import PackError, first_line
from sidevocab.host.loading import HUB_ID
from sidevocab.pack.card import CARD_SOURCE
from sidevocab.pack.manifest import CARD, FILES, MANIFEST


class HubOptions(TypedDict, total=False):
    """How to fetch from the Hub. They are passed to `huggingface_hub.snapshot_download`.

    Attributes:
        revision: A branch, a tag or a commit.
        token: An access token. By default it is the saved one, and False sends none.
        cache_dir: Where downloads are kept.
        local_files_only: Use the cache alone, and not the network.
        force_download: Download even what is cached.
    """

    revision: str | None
    token: str | bool | None
    cache_dir: str | Path | None
    local_files_only: bool
    force_download: bool


def locate(source: object, patterns: Sequence[str] = FILES, **options: Unpack[HubOptions]) -> Path:
    """Return the local folder of `source`, after downloading it if it is a Hub id.

    Args:
        source: A folder, or a Hub id as owner/name. A folder of that name comes first.
        patterns: The files to download.
        **options: How to fetch them.

    Raises:
        PackError: If there is no such folder or repository, or an option is unknown.
    """
    if not isinstance(source, str | os.PathLike):
        raise PackError(f"Give a pack's folder or its Hub id, not {source!r:.60}.")
    unknown = options.keys() - HubOptions.__annotations__.keys()
    if unknown:
        raise PackError(f"There is no option {min(unknown)!r}. Check its spelling.")
    folder = Path(source).expanduser()
    if os.path.lexists(folder):
        return folder
    missing = f"There is no pack at {folder}"
    if not (isinstance(source, str) and "/" in source and re.fullmatch(HUB_ID, source)):
        raise PackError(f"{missing}. Give a pack's folder, or its Hub id as owner/name.")
    try:
        return Path(str(snapshot_download(source, allow_patterns=list(patterns), **options)))
    except Exception as error:  # The HTTP library's own errors share no base with the Hub's.
        raise PackError(
            f"{missing}, and the Hub gave none of that name ({type(error).__name__}). "
            "Check the path, or the id, the revision and your access to it."
        ) from error


def push(
    files: Mapping[str, bytes],
    repo_id: str,
    *,
    private: bool,
    overwrite: bool,
    token: str | bool | None,
    commit_message: str,
) -> str:
    """Upload `files` in one commit, and return its hash. `Pack.push_to_hub` explains the rest."""
    api = HfApi(token=token)
    try:
        repo_id = _prepare_repository(api, repo_id, private=private, overwrite=overwrite)
        card = files[CARD].replace(CARD_SOURCE.encode(), repo_id.encode())
        contents = {**files, CARD: card}
        uploads = [CommitOperationAdd(name, content) for name, content in contents.items()]
        return api.create_commit(repo_id, uploads, commit_message=commit_message).oid
    except PackError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise PackError(
            f"Can't push to {repo_id} ({cause}). Check the id, and that your token may write there."
        ) from error


def _prepare_repository(api: HfApi, repo_id: str, *, private: bool, overwrite: bool) -> str:
    """Create the repository, or check that it is safe to write to, and return its full id."""
    try:
        return api.create_repo(repo_id, private=private).repo_id
    except HfHubHTTPError as error:
        # A token that may write to one repository may not be allowed to create any.
        if error.response.status_code not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):
            raise
    info = api.model_info(repo_id if "/" in repo_id else api.get_full_repo_name(repo_id))
    names = {file.rfilename for file in info.siblings or ()} - {".gitattributes"}
    if private and not info.private:
        raise PackError(f"{info.id} is public. To publish the pack, pass private=False (--public).")
    if names - {CARD} and MANIFEST not in names:
        raise PackError(f"{info.id} holds something other than a pack. Choose a new repository.")
    if names and not overwrite:
        raise PackError(
            f"{info.id} isn't empty. To replace its files, use --overwrite (overwrite=True)."
        )
    return info.id
