"""Fetching from the Hugging Face Hub, and pushing to it."""

import logging
import os
import re
import tempfile
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from sidevocab.errors import PackError, first_line
from sidevocab.files import user_path
from sidevocab.model.loading import HUB_ID, hub_trouble
from sidevocab.pack import card
from sidevocab.pack.storage import CARD, FILES, MANIFEST

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

logger = logging.getLogger(__name__)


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
        PackError: If there is no such folder or repository, the Hub can't be reached, or an
            option is unknown.
    """
    if not isinstance(source, str | os.PathLike):
        raise PackError(f"Give a pack's folder or its Hub id, not {source!r:.60}.")
    unknown = options.keys() - HubOptions.__annotations__.keys()
    if unknown:
        raise PackError(f"There is no option {min(unknown)!r}. Check its spelling.")
    folder = user_path(source)
    if os.path.lexists(folder):
        return folder
    missing = f"There is no pack at {folder}"
    if not (isinstance(source, str) and "/" in source and re.fullmatch(HUB_ID, source)):
        raise PackError(f"{missing}. Give a pack's folder, or its Hub id as owner/name.")
    try:
        return Path(str(snapshot_download(source, allow_patterns=list(patterns), **options)))
    except Exception as error:  # The HTTP library's own errors share no base with the Hub's.
        trouble = hub_trouble(error)
        if trouble:
            raise PackError(
                f"{source} isn't a local folder, and can't be downloaded: {trouble}"
            ) from error
        raise PackError(
            f"{missing}, and the Hub gave none of that name ({type(error).__name__}). "
            "Check the path, or the id, the revision and your access to it."
        ) from error


def push(
    pack: "Pack",
    repo_id: str,
    *,
    private: bool,
    overwrite: bool,
    token: str | bool | None,
    commit_message: str,
) -> str:
    """Upload a pack in one commit, and return its hash. See `Pack.push_to_hub`."""
    api, files = HfApi(token=token), pack.files()
    try:
        info = _prepare_repository(api, repo_id, private=private, overwrite=overwrite)
        text = files[CARD].decode(errors="replace")
        if CARD in _names(info):
            text = _with_edits_on_hub(api, info, pack, text)
        files[CARD] = text.replace(card.SOURCE_PLACEHOLDER, info.id).encode()
        uploads = [CommitOperationAdd(name, content) for name, content in files.items()]
        # The parent makes the commit fail if the repository is no longer what was checked.
        commit = api.create_commit(
            info.id, uploads, commit_message=commit_message, parent_commit=info.sha
        )
    except PackError:
        raise
    except Exception as error:
        raise PackError(f"Can't push to {repo_id}: {_why_not_pushed(error)}") from error
    if MANIFEST in _names(info) and any(term.removed for term in pack.all_terms):
        logger.warning("Earlier revisions of %s may still hold the removed terms.", info.id)
    return commit.oid


def _prepare_repository(api: HfApi, repo_id: str, *, private: bool, overwrite: bool) -> ModelInfo:
    """Create the repository if there is none, check that it is safe to write to, and return it."""
    try:
        repo_id = api.create_repo(repo_id, private=private).repo_id
    except HfHubHTTPError as error:
        # A token that may write to one repository may not be allowed to create any.
        if error.response.status_code not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):
            raise
    info = api.model_info(repo_id if "/" in repo_id else api.get_full_repo_name(repo_id))
    names = _names(info)
    if private and not info.private:
        raise PackError(f"{info.id} is public. To publish the pack, pass private=False (--public).")
    if names - {CARD} and MANIFEST not in names:
        raise PackError(f"{info.id} holds something other than a pack. Choose a new repository.")
    if names and not overwrite:
        raise PackError(
            f"{info.id} isn't empty. To replace its files, use --overwrite (overwrite=True)."
        )
    return info


def _names(info: ModelInfo) -> set[str]:
    return {file.rfilename for file in info.siblings or ()} - {".gitattributes"}


def _with_edits_on_hub(api: HfApi, info: ModelInfo, pack: "Pack", text: str) -> str:
    """Return the pack's card `text` with the edits in the repository's README, if they are kept."""
    with tempfile.TemporaryDirectory() as cache:
        path = api.hf_hub_download(info.id, CARD, revision=info.sha, cache_dir=cache)
        readme = Path(str(path)).read_text(encoding="utf-8-sig", errors="replace")
    if MANIFEST not in _names(info):
        return card.joined(readme, text)
    if not pack.edited_card:
        return card.refreshed(readme, text) if card.is_edited(readme, pack.manifest.base) else text
    if set(card.own_lines(readme)) - set(card.own_lines(text)):
        logger.warning(
            "The pack's edited README.md replaces one with other text, which stays in revision %s.",
            info.sha,
        )
    return text


def _why_not_pushed(error: Exception) -> str:
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if status in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):
        return "somebody else has just changed it. Look at their commit, and push again."
    return hub_trouble(error) or (
        f"{first_line(error).rstrip('.')}. Check the id, and that your token may write there."
    )
