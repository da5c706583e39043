"""The server's settings."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ServerConfig:
    """How packs are used, who may ask, and how much.

    Attributes:
        api_key: What every request but the health check must carry. Without one, only requests
            that are addressed to loopback are answered, and packs can't be changed.
        pack_dir: A folder whose packs may be loaded by name while the server runs.
        load_options: Passed to `SideVocab.load` for every pack.
        max_batch: The most sequences in one pass.
        max_queue: The most that wait for a place in the batch.
        max_context: The most tokens in a prompt and its reply together, if the model allows them.
        max_body: The most bytes in a request's body.
        origins: Those of the web pages that may call the server.
        truncate: Whether a text that is too long to embed is cut, where it would be refused.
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
