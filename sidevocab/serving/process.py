"""Listening on an address, and serving until a signal comes."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from sidevocab.errors import SideVocabError
from sidevocab.serving.rules import is_loopback

_GRACE_SECONDS = 30


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """Claim an address, so that a wrong one is found out before the model is loaded.

    Raises:
        SideVocabError: It is taken, or other machines could reach it and there is no key.
    """
    if not (api_key or is_loopback(host)):
        raise SideVocabError(
            f"Other machines can reach {host or 'every address'}, so it needs an API key. Set "
            "SIDEVOCAB_API_KEY, or leave out --host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise SideVocabError(
            f"Can't listen on port {port} of {host}: {error.strerror}. Try another --port."
        ) from error
    # Connections inherit this. Without it, each reply on a kept one waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def serve(load: Callable[[], FastAPI], listener: socket.socket) -> None:
    """Load the app, answer until Ctrl-C or SIGTERM, and give the open requests time to finish."""
    from sidevocab.serving.scheduler import in_passing_thread  # It imports torch, which is slow.

    app = in_passing_thread(load).result()
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
    server = uvicorn.Server(config)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, server.handle_exit)  # uvicorn sends it again once it has stopped.
    print(f"Serving at {_url_of(listener)}", flush=True)
    server.run([listener])
