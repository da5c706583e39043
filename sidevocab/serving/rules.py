"""Who may ask, and which packs may be loaded under which names, whatever runs the model."""

import ipaddress
import re
import secrets
from pathlib import Path

from sidevocab.errors import SideVocabError
from sidevocab.serving.errors import ApiError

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
