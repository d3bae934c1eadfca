"""The calls of the Riffle service. Each first learns who calls, and last turns its error into a status."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from riffle import RiffleError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.access.grants import Grant, UnknownCaller, bearer_secret
from riffle_server.service.access.recipes import Located
from riffle_server.service.monitoring.status import server_status
from riffle_server.service.read.call import ReadCall
from riffle_server.service.requests import Stopping, check_name, parse, status_of
from riffle_server.service.state import ServerState

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]
log = logging.getLogger(__name__)

SERVICE = "riffle.v1.Riffle"


class Handlers:
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def for_grpc(self) -> grpc.GenericRpcHandler:
        """Requests arrive as bytes, so that none is parsed for a stranger and a malformed one gets a clear error."""
        handlers = {
            "Read": grpc.stream_stream_rpc_method_handler(self._read),
            "Commit": self._unary("Commit", pb.CommitRequest, self._commit),
            "Commits": self._unary("Commits", pb.CommitsRequest, self._commits),
            "Status": self._unary("Status", pb.StatusRequest, self._status),
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def grant_of(self, context: Context) -> Grant:
        headers = dict(context.invocation_metadata() or ())
        return self._state.access.grant(bearer_secret(str(headers.get("authorization", ""))))

    @asynccontextmanager
    async def answering(self, method: str, context: Context) -> AsyncIterator[Grant]:
        code, details, client = grpc.StatusCode.OK, "", ""
        try:
            grant = self.grant_of(context)
            client = grant.name
            if self._state.is_stopping:
                raise Stopping
            yield grant
        except RiffleError as error:
            code, details = status_of(error)
            code = grpc.StatusCode.UNAUTHENTICATED if isinstance(error, UnknownCaller) else code
            if not isinstance(error, Stopping):
                facts = {"method": method, "code": code.name, "client": client, "peer": context.peer()}
                log.warning("A call failed: %s", details, extra=facts)
        except (asyncio.CancelledError, grpc.aio.InternalError):  # the second comes from writing to a client that left
            code = grpc.StatusCode.CANCELLED
        except Exception as error:
            log.exception("A call failed.", extra={"method": method, "client": client})
            code, details = status_of(RiffleError(f"the server failed: {type(error).__name__}: {error}"))
        self._state.calls_ended[method, code.name] += 1
        if code is grpc.StatusCode.CANCELLED:
            raise asyncio.CancelledError
        if code is not grpc.StatusCode.OK:
            await context.abort(code, details)

    def _unary(
        self, method: str, kind: type[M], answer: Callable[[M, Grant], Awaitable[Message]]
    ) -> grpc.RpcMethodHandler[Any, Any]:
        async def handle(request: bytes, context: Context) -> bytes:
            async with self.answering(method, context) as grant:
                return (await answer(parse(kind, request), grant)).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _read(self, _: object, context: Context) -> None:
        async with self.answering("Read", context):
            await ReadCall(self._state, context, lambda recipe: self._locate(recipe, self.grant_of(context))).run()

    async def _commit(self, request: pb.CommitRequest, grant: Grant) -> pb.CommitReply:
        located = await self._locate_job(request.recipe, request.job, grant)
        check_name("label", request.label)
        snapshots = self._state.opener.snapshots(located.scope)
        outdated_by = await self._state.commits.add(located.commit_scope, request, snapshots)
        return pb.CommitReply(outdated_by=outdated_by)

    async def _commits(self, request: pb.CommitsRequest, grant: Grant) -> pb.CommitsReply:
        located = await self._locate_job(request.recipe, request.job, grant)
        return pb.CommitsReply(commits=await self._state.commits.of_job(located.commit_scope, request.job))

    async def _status(self, request: pb.StatusRequest, grant: Grant) -> pb.StatusReply:
        return await server_status(self._state, grant, request.stored_jobs)

    def _locate(self, recipe: pb.RecipeRef, grant: Grant) -> Located:
        located = self._state.recipes.locate(recipe, grant.allows)
        grant.require(located.scope)
        return located

    async def _locate_job(self, recipe: pb.RecipeRef, job: str, grant: Grant) -> Located:
        recipe.ClearField("local_digest")  # commits outlast edits
        located = self._locate(recipe, grant)
        check_name("job", job)
        if not self._state.opener.snapshots(located.scope):  # a job that runs may commit though its file has gone
            await self._state.opener.quickly(located.check)
        return located
