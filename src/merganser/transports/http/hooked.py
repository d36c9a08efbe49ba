"""The exchange of a request whose server or view has SSE hooks."""

import asyncio
import functools
from typing import Any

from merganser.core.codec import encode, error_reply, one_line
from merganser.errors import MCPError
from merganser.protocol.envelope import parse
from merganser.runtime import failures
from merganser.transports.http.exchange import Exchange

SSE_HOOKS = ("before_sse_send", "after_sse_send")


class HookedExchange(Exchange):
    """Takes the frames apart again, so that servers without these hooks encode only once."""

    @functools.cached_property
    def _in_order(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def write(self, frames: bytes) -> None:
        extensions, sent, rewritten = self._request.extensions, [], []
        async with self._in_order:
            for frame in frames.split(self.suffix)[:-1]:
                fields, _, data = frame.partition(self.prefix)
                if data:
                    if (data := await self._before(parse(data))) is None:
                        continue
                    frame = fields + self.prefix + data
                    sent.append(data)
                rewritten.append(frame + self.suffix)
            await super().write(b"".join(rewritten) or b":" + self.suffix)
        for data in () if self.gone else sent:
            try:
                await extensions.notify_hooks("after_sse_send", parse(data))
            except BaseException as error:
                self._report("An after_sse_send hook", error)

    async def _before(self, message: Any) -> Any:
        """A hook may be there to hide something, so if it fails the message is not sent."""
        is_response = isinstance(message, dict) and "method" not in message
        id_json = encode(message.get("id")) if is_response else None
        try:
            hooks = self._request.extensions
            return one_line(encode(await hooks.run_hooks("before_sse_send", value=message)))
        except BaseException as error:
            refusal = self._report("A before_sse_send hook", error)
            return None if id_json is None else one_line(error_reply(refusal, id_json).body)

    def _report(self, what: str, error: BaseException) -> MCPError:
        return failures.as_refusal(what, error, self._owner.worker.service.debug)
