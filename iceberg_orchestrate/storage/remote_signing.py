"""S3 without keys: each request leaves unsigned, but for the headers that a signer gives it."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from ..errors import import_extra

Headers: TypeAlias = Mapping[str, Sequence[str]]


class Signer(Protocol):
    """Its repr is part of the key of an open file system, so it differs wherever the permissions may."""

    def __call__(self, method: str, region: str, uri: str, headers: Headers) -> tuple[str, Headers]:
        """The address and the headers to send."""


def signing_session(signer: Signer) -> Any:
    async def sign(request: Any, **_: Any) -> None:
        headers = {
            name: [value.decode() if isinstance(value, bytes) else value] for name, value in request.headers.items()
        }
        region = request.context.get("client_region") or "us-east-1"
        # On a thread, since all requests of the process share this event loop.
        request.url, signed = await asyncio.to_thread(signer, request.method, region, request.url, headers)
        for name, values in signed.items():
            if name.lower() != "cache-control":  # the signer's word on its own answer
                del request.headers[name]
                request.headers[name] = ", ".join(values)

    session = import_extra("aiobotocore.session", "s3").AioSession()
    # A trailing checksum needs a signature for streams, and signers give the one for an unsigned payload.
    session.set_config_variable("request_checksum_calculation", "when_required")
    session.register("request-created.s3", sign)
    return session
