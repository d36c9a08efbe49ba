"""The exchange of a request whose server or view has SSE hooks."""

import asyncio
import functools
from typing import Any

from merganser.core.codec import Reply, encode, error_reply, one_line
from merganser.errors import AskError, MCPError
from merganser.handlers.extensions import SSE_HOOKS
from merganser.protocol.envelope import parse
from merganser.runtime import failures
from merganser.transports.http.exchange import Exchange

__all__ = ["SSE_HOOKS", "HookedExchange"]


class HookedExchange(Exchange):
    """Takes the frames apart again, so that servers without these hooks encode only once."""

    @functools.cached_property
    def _in_order(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def finish(self, reply: Reply | None) -> None:
        # As plain JSON, the result of a silent call would slip past the hooks.
        if self.streams and reply is not None and reply.status == 200 and reply.body:
            await self.emit(reply.body)
            reply = None
        await super().finish(reply)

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
        if isinstance(message, list):  # a batch's replies
            return b"[%b]" % b",".join([await self._before(reply) for reply in message])
        message_id, is_response = message.get("id"), "method" not in message
        try:
            changed = await self._request.extensions.run_hooks("before_sse_send", value=message)
            _check(changed, message_id, is_response)
            return one_line(encode(changed))
        except BaseException as error:
            refusal = self._report("A before_sse_send hook", error)
        if is_response:
            return one_line(error_reply(refusal, encode(message_id)).body)
        session = self._request.session
        if session is not None and (ask := session.asks.get(message_id)) and not ask.done():
            ask.set_exception(AskError(f"The request was not sent. {refusal.message}"))
        return None

    def _report(self, what: str, error: BaseException) -> MCPError:
        return failures.as_refusal(what, error, self._owner.worker.service.debug)


def _check(message: Any, message_id: Any, is_response: bool) -> None:
    """Someone waits for a message that has an id, and would wait for ever for anything else."""
    needed = {"result", "error"} if is_response else {"method"}
    if not (isinstance(message, dict) and message.get("id") == message_id and needed & {*message}):
        raise TypeError("The hook must return None, or a message of the same kind and id")
