"""A batch: its messages run side by side, and their replies go out as one array."""

import asyncio

from merganser.core.call import Call
from merganser.core.codec import Reply, error_reply
from merganser.core.request import Request
from merganser.errors import INVALID_REQUEST, MCPError
from merganser.protocol.envelope import id_in
from merganser.runtime import failures
from merganser.runtime.lifecycle import receive_one_way
from merganser.runtime.outlets import BatchOutlet, Outlet
from merganser.runtime.run import Run
from merganser.runtime.worker import Worker


async def run_batch(
    worker: Worker, messages: list[bytes], request: Request, outlet: Outlet
) -> None:
    replies = BatchOutlet(outlet)
    # Unlike `gather`, a group goes on when one of its tasks is cancelled.
    async with asyncio.TaskGroup() as group:
        for body in messages:
            group.create_task(_run_member(worker, body, request, replies))
    await replies.send()


async def _run_member(worker: Worker, body: bytes, batch: Request, replies: BatchOutlet) -> None:
    service = worker.service
    # Each has a request of its own, and so a view of its own.
    request = Request(batch.pairs, batch.method)
    request.session, request.auth, request.client = batch.session, batch.auth, batch.client
    try:
        if (verdict := service.identify(request)) is not None:
            await verdict
    except BaseException as error:
        refusal = failures.as_refusal("Authentication", error, service.debug)
        return await replies.finish(error_reply(refusal, id_in(body)))

    call = service.router.route(body, request)
    if isinstance(call, Reply):
        return await replies.finish(call)
    if not isinstance(call, Call):
        return await replies.finish(error_reply(MCPError(INVALID_REQUEST, "Batches do not nest")))
    run = Run(service, worker, call, replies)
    if call.id_json is None or call.method is None:
        return await receive_one_way(run, request.session.calls)
    if call.stateless:
        reason = f"{call.revision.version} has no batches"
        return await replies.finish(call.fail(MCPError(INVALID_REQUEST, reason)))
    return await run.execute(asyncio.current_task())
