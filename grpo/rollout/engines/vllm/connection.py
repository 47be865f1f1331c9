"""The HTTP session with a vLLM server, over TCP or a Unix socket."""

import asyncio
import os
from typing import Any

import aiohttp

UNIX = "unix://"  # followed by the socket's path

_SECONDS_BEFORE_RETRY = 0.05


class _WaitingUnixConnector(aiohttp.UnixConnector):
    """Waits while the server's queue of connections is full, as TCP does. asyncio gives a socket with no peer then."""

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        while True:
            connection = await super().connect(*arguments, **options)
            if connection.transport and connection.transport.get_extra_info("peername"):
                return connection
            connection.close()
            await asyncio.sleep(_SECONDS_BEFORE_RETRY)


def open_session(url: str) -> aiohttp.ClientSession:
    """A session with no timeout, which sends the key in `VLLM_API_KEY`."""
    # The server drops idle connections, and one dropped just as it is reused would look like a crash.
    connector: aiohttp.BaseConnector
    if url.startswith(UNIX):
        connector = _WaitingUnixConnector(url.removeprefix(UNIX), limit=0, force_close=True)
    else:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
    key = os.environ.get("VLLM_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), headers=headers)


def http_url(url: str) -> str:
    """What routes are appended to."""
    return "http://localhost" if url.startswith(UNIX) else url
