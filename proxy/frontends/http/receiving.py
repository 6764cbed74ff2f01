"""The routes that receive and re-read."""

from proxy.core.clock import now_ms
from proxy.core.errors import NotFound
from proxy.frontends.http.access import OWNER, STREAM, Call
from proxy.frontends.http.models import EncodedEvent, EncodedPage, Paging, Resumption
from proxy.frontends.http.strategies import invalid
from proxy.frontends.http.stream import Stream
from proxy.web import Routes, parse

routes = Routes[Call](access=OWNER)
_NOT_KEPT = "no such message is kept for this receiver"


@routes.add("GET", "/api/receivers/{id}/receive", access=STREAM, media="text/event-stream")
async def receive(call: Call, id: str, query: Resumption) -> None:
    """Receive messages as Server-Sent Events, each with an Event as its data.

    The stream resumes after `Last-Event-ID`, and replaces any other of the same receiver.
    """
    if header := call.request.getHeader(b"last-event-id"):
        query = parse(Resumption, {"lastEventId": header.decode("latin-1")})
    if query.last_event_id and query.last_event_id > await call.projects.received.newest(id):
        raise invalid("lastEventId", "this receiver has had no such event")
    has_left = call.request.channel is None
    if not has_left and call.request.method != b"HEAD":
        await Stream(call, call.profile(id)).run(query.last_event_id)


@routes.add("GET", "/api/receivers/{id}/messages")
async def list_messages(call: Call, id: str, query: Paging) -> EncodedPage:
    """List the kept messages, the oldest first."""
    kept = await call.projects.received.kept(id, query.after, query.limit, now_ms())
    after = kept[-1][0] if kept else query.after
    return b'{"messages":[%b],"after":%d}' % (b",".join([line for _, line in kept]), after)


@routes.add("GET", "/api/receivers/{id}/message/{messageId}")
async def read_message(call: Call, id: str, messageId: str) -> EncodedEvent:
    """Read a kept message again."""
    if (line := await call.projects.received.find(id, messageId, now_ms())) is None:
        raise NotFound(_NOT_KEPT)
    return line


@routes.add("DELETE", "/api/receivers/{id}/message/{messageId}", status=204)
async def delete_message(call: Call, id: str, messageId: str) -> None:
    """Delete a kept message, from the log that streams resume from too."""
    if not await call.projects.received.delete(id, messageId, now_ms()):
        raise NotFound(_NOT_KEPT)
