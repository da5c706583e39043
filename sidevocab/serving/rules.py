"""What the embedded server and the vLLM plugin share: settings, errors, and access control.

The command line imports this before it loads anything, so it imports neither torch nor FastAPI.
"""

import ipaddress
import logging
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from sidevocab.errors import SideVocabError, WrongBaseError

logger = logging.getLogger(__name__)

T = TypeVar("T")

BASE = "base"
"""The model name of the base with no pack."""

_FOLDER_NAME = re.compile(r"\w[\w.-]{0,127}")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class ServerConfig:
    """How packs are loaded, who may call the server, and its limits.

    Attributes:
        api_key: What every request but the health check must carry. Without one, only requests
            that are addressed to loopback are answered, and packs can't be changed.
        pack_dir: A folder whose packs may be loaded by name while the server runs.
        load_options: Passed to `SideVocab.load` for every pack.
        max_batch: The most sequences in one pass.
        max_queue: The most that wait for a slot in the batch.
        max_context: The most tokens in a prompt and its reply together, if the model allows them.
        max_body: The most bytes in a request's body.
        origins: The origins that CORS allows.
        truncate: Whether a text that is too long to embed is truncated instead of refused.
    """

    api_key: str | None = field(default=None, repr=False)
    pack_dir: Path | None = None
    load_options: dict[str, bool] = field(default_factory=dict)
    max_batch: int = 16
    max_queue: int = 256
    max_context: int = 8192
    max_body: int = 1_000_000
    origins: tuple[str, ...] = ()
    truncate: bool = False


class ApiError(Exception):
    """An HTTP error in the shape of OpenAI's. Its message is for the client.

    Args:
        status: The HTTP status.
        message: What is wrong, and what to do.
        code: OpenAI's name for this error, if it has one.
        param: The field of the request that is at fault.

    Attributes:
        body: The JSON object that the client gets.
        headers: The HTTP headers that go with its status.
    """

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = _ERROR_TYPES.get(
            status, "server_error" if status >= 500 else "invalid_request_error"
        )
        self.status, self.headers = status, _ERROR_HEADERS.get(status, {})
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Return the response to any error. One that isn't the client's is logged and not shown."""
        if isinstance(error, ApiError):
            return error
        logger.error("A request failed.", exc_info=error)
        return cls(500, "The server failed to answer. Its log has the cause.")


class PackSources:
    """Where each pack that may be loaded is. A request gives a name, and never a path.

    Args:
        sources: The folders or Hub ids of the packs that the server starts with.
        pack_dir: A folder whose packs may be loaded by name.

    Attributes:
        given: `sources`, by model name.

    Raises:
        SideVocabError: Two of them have one name.
    """

    def __init__(self, sources: Iterable[str], pack_dir: Path | None) -> None:
        self._pack_dir = pack_dir
        self.given: dict[str, str] = {}
        for source in sources:
            if (name := name_of(source)) == BASE or name in self.given:
                raise SideVocabError(
                    f"{source} would be the model {name!r}, and that name is taken. Rename its "
                    "folder, or give a link to it."
                )
            self.given[name] = source

    def find(self, name: str) -> str | Path:
        """Return the source that was given at the start, or else the one in the folder of packs."""
        if name in self.given:
            return self.given[name]
        folder = self._pack_dir
        if folder and name != BASE and _FOLDER_NAME.fullmatch(name) and (folder / name).is_dir():
            return folder.absolute() / name
        message = "No such pack was given at the start, or is in the server's --pack-dir."
        raise ApiError(404, message, "model_not_found", "model")


def name_of(source: str) -> str:
    """Return the model name of a folder or a Hub id."""
    return Path(source).expanduser().absolute().name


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
        # Otherwise a web page could reach the server by DNS rebinding.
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
def naming_pack(name: str) -> Iterator[None]:
    """Add the pack's name to any error in the block, as a server may load several."""
    try:
        yield
    except SideVocabError as error:
        raise type(error)(f"{name}: {error}") from error


@contextmanager
def hiding_paths(name: str) -> Iterator[None]:
    """Log why the block couldn't load a pack, which may name paths, and raise without them."""
    try:
        yield
    except SideVocabError as error:
        logger.warning("The pack %s wasn't loaded: %s", name, error)
        why = "is for another base" if isinstance(error, WrongBaseError) else "can't be used"
        raise ApiError(400, f"That pack {why}. The server's log says more.") from error
