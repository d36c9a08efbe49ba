"""The tasks extension: a tool call that has handed its client an id, and runs on."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast

import msgspec

from merganser.cluster.base import (
    Cluster,
    ClusterUnavailableError,
    WorkerGoneError,
    WorkerLostError,
)
from merganser.core.codec import Reply, encode
from merganser.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    MCPError,
    MissingCapabilityError,
    busy,
)
from merganser.handlers.context import Context
from merganser.handlers.extensions import Capability
from merganser.handlers.tools import Tool
from merganser.protocol.envelope import parse, read_params
from merganser.runtime import hub, ids
from merganser.runtime.asks import await_answer, check_capabilities

if TYPE_CHECKING:
    from merganser.runtime.run import Run
    from merganser.runtime.worker import Send, Worker

logger = logging.getLogger("merganser")

EXTENSION = "io.modelcontextprotocol/tasks"
METHODS = ("tasks/get", "tasks/update", "tasks/cancel")
_POLL_INTERVAL_MS = 500
_CHANNEL = b"t"


class _Order(msgspec.Struct, tag_field="version", tag=1):
    """What a client wants of a task, as it travels to the task's worker."""

    action: str
    task_id: str
    principal: str | None
    answers: dict[str, Any] = {}


class _Record(msgspec.Struct, tag_field="version", tag=1):
    """What is stored of a task, to outlive its worker."""

    principal: str | None
    task: dict[str, Any]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _failure(error: dict[str, Any]) -> dict[str, Any]:
    return {"status": "failed", "statusMessage": error["message"], "error": error}


def _takes_tasks(run: "Run") -> bool:
    extensions = run.client_capabilities.get("extensions")
    return run.call.stateless and isinstance(extensions, dict) and EXTENSION in extensions


def _require_extension(run: "Run") -> None:
    if not _takes_tasks(run):
        raise MissingCapabilityError({"extensions": {EXTENSION: {}}})


class Task:
    """The outlet of a detached call: what the call sends becomes the task's state."""

    streams = False

    def __init__(self, run: "Run") -> None:
        self._worker = worker = run.worker
        self.run: Run | None = run
        self.id = ids.new_id(worker.service.signer, b"task", worker.id)
        self.principal = run.principal
        self.expires = worker.loop.time() + worker.limits.task_seconds
        self._asks: dict[str, tuple[dict[str, Any], asyncio.Future[dict[str, Any]]]] = {}
        self._keys: set[str] = set()
        created = _now()
        self._state: dict[str, Any] = {
            "taskId": self.id,
            "status": "working",
            "createdAt": created,
            "lastUpdatedAt": created,
            "ttlMs": int(worker.limits.task_seconds * 1000),
            "pollIntervalMs": _POLL_INTERVAL_MS,
        }

    def snapshot(self) -> dict[str, Any]:
        open_asks = {key: ask for key, (ask, answer) in self._asks.items() if not answer.done()}
        if open_asks and self.run is not None:
            return self._state | {"status": "input_required", "inputRequests": open_asks}
        return dict(self._state)

    def _change(self, **fields: Any) -> None:
        self._state |= fields | {"lastUpdatedAt": _now()}
        head = hub.event_head("notifications/tasks", self.snapshot())
        self._worker.publish(hub.TASK + self.id, head)

    def report_progress(self, update: dict[str, Any]) -> None:
        count = "/".join(f"{update[key]:.15g}" for key in ("progress", "total") if key in update)
        self._change(statusMessage=update.get("message") or count)

    async def ask(
        self, method: str, params: dict[str, Any], key: str | None, seconds: float
    ) -> dict[str, Any]:
        if self.run is None:
            raise asyncio.CancelledError
        question = {"method": method, "params": params}
        check_capabilities(self.run, [question])
        if key is None or key in self._keys:  # A task may never use a key twice.
            key = f"{key or 'ask'}#{len(self._keys) + 1}"
        self._keys.add(key)
        answer = self._worker.loop.create_future()
        self._asks[key] = (question, answer)
        self._change()
        try:
            return await await_answer(answer, method, seconds)
        finally:
            del self._asks[key]
            self._change()

    def obey(self, order: _Order) -> None:
        if order.action == "cancel" and self.run is not None:
            self.run.stop()
        for key, response in order.answers.items():
            if key in self._asks and not self._asks[key][1].done():
                self._asks[key][1].set_result(response)

    async def store(self) -> None:
        if (cluster := self._worker.cluster) is not None:
            seconds = max(self.expires - self._worker.loop.time(), 1)
            await cluster.store(self.id, encode(_Record(self.principal, self._state)), seconds)

    async def emit(self, message: bytes, answer: asyncio.Future[Any] | None = None) -> None:
        """A task has no stream."""

    async def finish(self, reply: Reply | None) -> None:
        self.run = None
        self._state.pop("statusMessage", None)
        response = {} if reply is None else parse(reply.body)
        if "result" in response:
            self._change(status="completed", result=response["result"])
        else:
            self._change(**_failure(response["error"]) if response else {"status": "cancelled"})
        try:
            await self.store()
        except ClusterUnavailableError as error:
            logger.warning("A task's result is kept by this worker alone: %s", error)


class Tasks:
    """Those of one worker."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self.by_id: dict[str, Task] = {}
        worker.channels[_CHANNEL] = self._serve_peer

    async def begin(self, run: "Run", tool: Tool) -> None:
        if tool.task == "required":
            _require_extension(run)
        if not tool.detaches_itself:
            await self.detach(run)

    async def detach(self, run: "Run") -> bool:
        if run.task is not None or not _takes_tasks(run):
            return run.task is not None
        if run.replay is not None and run.replay.waiting:
            await run.replay.park()  # This round is about to end with those questions.
        limit = self._worker.limits.tasks
        if len(self.by_id) >= limit:
            raise busy(f"The server holds {limit} tasks (Limits.tasks)")
        task = Task(run)
        self.by_id[task.id] = task
        try:
            await task.store()
        except BaseException as error:
            del self.by_id[task.id]
            if isinstance(error, ClusterUnavailableError):
                raise busy(str(error)) from None
            raise
        outlet, run.outlet, run.task = run.outlet, task, task
        run.submit_to_thread = None
        created = run.encode_result({"resultType": "task", **task.snapshot()})
        await outlet.finish(run.call.succeed(created))
        return True

    def sweep(self, now: float) -> None:
        # All have one lifetime, so the oldest expire first.
        while (task := next(iter(self.by_id.values()), None)) and task.expires <= now:
            del self.by_id[task.id]
            if task.run is not None:
                task.run.stop(MCPError("The task ran past its time (Limits.task_seconds)"))

    async def subscribe(self, run: "Run", listener: hub.Listener, task_ids: list[str]) -> list[str]:
        """Subscribe to those of the tasks that the caller may see, and say which they are."""
        _require_extension(run)
        visible = []
        for task_id in task_ids:
            listener.subscribe(hub.TASK + task_id)
            if await self.deliver(_Order("get", task_id, run.principal)) is None:
                listener.unsubscribe(hub.TASK + task_id)
            else:
                visible.append(task_id)
        return visible

    async def deliver(self, order: _Order) -> dict[str, Any] | None:
        """The task's state after the order; None if there is no such task for this caller."""
        worker = self._worker
        owner = ids.owner_of(worker.service.signer, b"task", order.task_id)
        if owner is None or owner == worker.id or worker.cluster is None:
            return self._apply(order)
        try:
            stored = await _load(worker.cluster, order)
            if stored is not None and stored["status"] != "working":
                return stored
            try:
                return await _ask_owner(worker.cluster, owner, order)
            except WorkerGoneError:
                stored = await _load(worker.cluster, order)  # It may have finished as it left.
        except (ClusterUnavailableError, WorkerLostError) as error:
            raise busy(f"The task's worker cannot be reached: {error}") from None
        if stored is None or stored["status"] != "working":
            return stored
        return stored | _failure({"code": INTERNAL_ERROR, "message": "The task's worker has died"})

    def _apply(self, order: _Order) -> dict[str, Any] | None:
        task = self.by_id.get(order.task_id)
        if task is None or task.principal != order.principal:
            return None
        task.obey(order)
        return task.snapshot()

    async def _serve_peer(self, request: bytes, send: "Send") -> None:
        await send(encode(self._apply(msgspec.json.decode(request, type=_Order))))


async def _load(cluster: Cluster, order: _Order) -> dict[str, Any] | None:
    stored = await cluster.load(order.task_id)
    record = None if stored is None else msgspec.json.decode(stored, type=_Record)
    return record.task if record is not None and record.principal == order.principal else None


async def _ask_owner(cluster: Cluster, owner: str, order: _Order) -> dict[str, Any] | None:
    async def ask() -> dict[str, Any] | None:
        async with contextlib.aclosing(cluster.forward(owner, _CHANNEL + encode(order))) as frames:
            state: dict[str, Any] | None = parse(await anext(frames))
            return state

    try:
        return await ask()
    except WorkerLostError:
        # A broken link is not a dead worker. An order may safely be given twice, to find out.
        return await ask()


class _Params(msgspec.Struct):
    taskId: str
    inputResponses: dict[str, dict[str, Any]] = {}


class TasksCapability(Capability):
    extension = EXTENSION

    def setup(self) -> None:
        self.handlers = {"get": self.get, "update": self.update, "cancel": self.cancel}

    async def get(self, params: dict[str, Any], ctx: Context) -> dict[str, Any]:
        return await self._deliver("get", params, ctx)

    async def update(self, params: dict[str, Any], ctx: Context) -> None:
        await self._deliver("update", params, ctx)

    async def cancel(self, params: dict[str, Any], ctx: Context) -> None:
        await self._deliver("cancel", params, ctx)

    async def _deliver(self, action: str, params: dict[str, Any], ctx: Context) -> dict[str, Any]:
        run = cast("Run", ctx._run)
        _require_extension(run)
        given = read_params(params, _Params)
        answers = given.inputResponses if action == "update" else {}
        state = await run.worker.tasks.deliver(_Order(action, given.taskId, run.principal, answers))
        if state is None:
            raise MCPError(INVALID_PARAMS, "There is no such task, or it has expired")
        return state
