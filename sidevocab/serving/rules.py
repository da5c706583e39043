"""Who may ask, and which packs may be loaded under which names, whatever runs the model."""

import ipaddress
import logging
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sidevocab.errors import SideVocabError, WrongBaseError
from sidevocab.serving.errors import ApiError

if TYPE_CHECKING:
    from sidevocab.pack import Pack
    from sidevocab.tokenization.term_index import TermIndex

logger = logging.getLogger(__name__)

T = TypeVar("T")

BASE = "base"

_FOLDER_NAME = re.compile(r"\w[\w.-]{0,127}")


def is_loopback(host: str) -> bool:
    """Return whether a name or an address stands for this machine alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_caller(api_key: str | None, authorization: str, host: str) -> None:
    """Raise an `ApiError` unless a request with this header and this host may be answered."""
    if api_key:
        scheme, _, given = authorization.partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if not (is_right and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
            raise ApiError(401, message, "invalid_api_key")
    elif not is_loopback(host):
        # Otherwise a web page could reach it, through a name that resolves to loopback.
        raise ApiError(403, "Use localhost as the host, or start the server with an API key.")


def check_may_change(has_key: bool) -> None:
    """Refuse to change packs on a server without a key. With one, the request has carried it."""
    if not has_key:
        raise ApiError(403, "Changing packs needs an API key. Start the server with one.")


def model_named(name: str, models: Mapping[str, T]) -> T:
    """Return a model, or raise an error that lists the others."""
    if name not in models:
        message = f"There is no model {name!r:.80}. There are: {', '.join(models)}."
        raise ApiError(404, message, "model_not_found", "model")
    return models[name]


@contextmanager
def hiding_paths(name: str) -> Iterator[None]:
    """Log why the block couldn't load a pack, which may name paths, and tell the client less."""
    try:
        yield
    except SideVocabError as error:
        logger.warning("The pack %s wasn't loaded: %s", name, error)
        why = "is for another base" if isinstance(error, WrongBaseError) else "can't be used"
        raise ApiError(400, f"That pack {why}. The server's log says more.") from error


def warn_if_untrained(name: str, pack: "Pack", term_indexes: Iterable["TermIndex"]) -> None:
    """Log a warning if a term that is in use was never trained."""
    terms = (term for index in term_indexes for term, _ in index.in_use.values())
    if not all(term.meaning or term in pack.trained_terms for term in terms):
        logger.warning("The pack %s has untrained terms: reading them costs accuracy.", name)


def name_of(source: str) -> str:
    """Return the model name of a folder or a Hub id."""
    return Path(source).expanduser().absolute().name


class PackSources:
    """Where each pack that may be loaded is. A request gives a name, and never a path.

    Args:
        pack_dir: A folder whose packs may be loaded by name.
    """

    def __init__(self, pack_dir: Path | None) -> None:
        self._pack_dir = pack_dir
        self._given: dict[str, str] = {}

    def add(self, source: str) -> str:
        """Allow a folder or a Hub id to be loaded, and return the name that it goes by."""
        name = name_of(source)
        if name == BASE or name in self._given:
            raise SideVocabError(
                f"{source} would be the model {name!r}, and that name is taken. Rename its folder, "
                "or give a link to it."
            )
        self._given[name] = source
        return name

    def find(self, name: str) -> str | Path:
        """Return the source that was given at the start, or else the one in the folder of packs."""
        if name in self._given:
            return self._given[name]
        folder = self._pack_dir
        if folder and name != BASE and _FOLDER_NAME.fullmatch(name) and (folder / name).is_dir():
            return folder.absolute() / name
        message = "No such pack was given at the start, or is in the server's --pack-dir."
        raise ApiError(404, message, "model_not_found", "model")
