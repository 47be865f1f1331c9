"""Reads a server's reply, which may never end."""

import aiohttp


async def read_reply(response: aiohttp.ClientResponse, limit: int) -> bytes | None:
    """The reply's body, or None as soon as it is past `limit` bytes, counted after decompression."""
    reply = bytearray()
    async for piece in response.content.iter_any():
        reply += piece
        if len(reply) > limit:
            return None
    return bytes(reply)
