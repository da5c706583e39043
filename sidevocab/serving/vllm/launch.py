"""Starting `vllm serve` with the plugin."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import NoReturn

from sidevocab.errors import SideVocabError
from sidevocab.files import user_path
from sidevocab.pack import Pack
from sidevocab.serving.rules import BASE, PackSources, ServerConfig
from sidevocab.serving.vllm import (
    DRAFTING,
    ENGINE_OPTIONS,
    NAME,
    SPARE_IDS,
    VARIABLE,
    Settings,
)
from sidevocab.terms import count_forms

_LIMITS = {
    "max_batch": "--max-num-seqs",
    "max_context": "--max-model-len",
    "max_queue": "--max-num-queued-reqs",
}


def launch(
    sources: Sequence[str],
    base: tuple[str, str | None],
    address: tuple[str, int],
    config: ServerConfig,
    options: Sequence[str],
) -> NoReturn:
    """Replace this process with vLLM's server.

    Args:
        sources: The folders or Hub ids of the packs.
        base: The base's name and revision.
        address: The host and the port.
        config: The key, and how packs are used.
        options: The user's own flags for vLLM.

    Raises:
        SideVocabError: A pack can't be read, two have one name, or an option is misplaced.
    """
    for limit, flag in _LIMITS.items():
        if getattr(config, limit) != getattr(ServerConfig, limit):
            raise SideVocabError(f"With vLLM, give {flag} after -- in place of {_flag(limit)}.")
    if config.truncate:
        raise SideVocabError("--truncate is for embeddings, which only the embedded server gives.")
    fixed = {**ENGINE_OPTIONS, "host": address[0], "port": address[1], "api_server_count": 1}
    for option in options:
        name = option.partition("=")[0].lstrip("-").replace("-", "_")
        if option.startswith("--") and name in ("host", "port", "api_key", "model"):
            raise SideVocabError(f"Give {_flag(name)} before --, as an option of sidevocab.")
        if option.startswith("--") and name in fixed:
            raise SideVocabError(f"Packs need their own {_flag(name)}. Leave it out.")

    packs = list(map(Pack.from_pretrained, PackSources(sources, config.pack_dir).given.values()))
    given = Settings.from_environment().model_dump(include={"capacity"}, exclude_unset=True)
    ids = [count_forms(pack.all_terms) for pack in packs]
    settings = Settings(
        packs=tuple(sources),
        pack_dir=config.pack_dir,
        load_options=config.load_options,  # type: ignore[arg-type]
        # A pack's new version is loaded before its old one is freed.
        capacity=given.get("capacity", sum(ids) + max(ids) + SPARE_IDS),
        max_body=config.max_body,
    )

    name, revision = base
    defaults = {"served_model_name": BASE, "allowed_origins": json.dumps(config.origins)}
    defaults |= {"revision": revision} if revision else {}
    if any(pack.drafter for pack in packs):  # Every request then pays for verifying drafts.
        defaults["speculative_config"] = json.dumps(DRAFTING)
    name = str(user_path(name)) if name.startswith("~") else name
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", name]
    flags = [*_flags(defaults), "--language-model-only", *options, *_flags(fixed)]  # The last wins.
    os.execve(sys.executable, command + flags, _environment(settings, config.api_key))


def _environment(settings: Settings, api_key: str | None) -> dict[str, str]:
    """Return vLLM's environment. By default it sends no usage statistics, and stays on loopback."""
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if "VLLM_HOST_IP" not in os.environ:  # Whoever spans several machines sets it.
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    # Routes are added only by plugins that are listed, and a list turns off all the others.
    groups = {group for group in entry_points().groups if group.startswith("vllm.")}
    groups.discard("vllm.endpoint_plugins")
    installed = ",".join(point.name for group in groups for point in entry_points(group=group))
    own = {
        VARIABLE: settings.model_dump_json(),
        "VLLM_PLUGINS": f"{NAME},{os.environ.get('VLLM_PLUGINS', installed)}",
    }
    return defaults | dict(os.environ) | own | ({"VLLM_API_KEY": api_key} if api_key else {})


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"{_flag(name)}={value}" for name, value in values.items()]
