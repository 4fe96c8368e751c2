"""The viewer: the list, the pages of a run, and what a model was sent. It only reads, through public methods."""

import hashlib
import re
import secrets
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice, takewhile
from typing import Any
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from store.api.conversation import Conversation
from store.api.store import Store
from store.errors import InvalidArgument, LimitExceeded, NotFound, NotOwner, StoreError
from store.model.json import dumps
from store.model.results import ConversationInfo, SearchHit, as_microseconds
from store.render.calls import ShownOutput
from store.render.page import Page, rendered
from store.render.words import gist, metadata_in, time_in

PAGE_MESSAGES = 100
LIST_ROWS = 50
_MOST_FAILURES = 500
_OPENING_MESSAGES = 4
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; "
    "script-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_ANCHOR = re.compile(r"([mrs]?)(\d{1,18})(?!\d)", re.ASCII)


def viewer(db: Store, token: str) -> ASGIApp:
    """Every address begins with ``token``. A cookie would not do, since browsers send it to every port of a host."""
    views = {"": _list, "run": _run, "sent": _sent, "viewer.js": _script}
    routes = [Route(f"/{token}/{path}", partial(view, db)) for path, view in views.items()]
    pages = Starlette(routes=routes, exception_handlers={StoreError: _error})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if secrets.compare_digest(scope["path"][1:].partition("/")[0].encode(), token.encode()):
            await pages(scope, receive, send)
        else:
            await PlainTextResponse("Open the address that the command printed.", 403)(scope, receive, send)

    return TrustedHostMiddleware(guarded, ["127.0.0.1", "localhost"])


def _address(path: str, /, **query: Any) -> str:
    return f"{path}?{urlencode({name: value for name, value in query.items() if value not in (None, '')}, doseq=True)}"


def _run_address(id: str, at: int | str | None = None) -> str:
    return _address("run", id=id, at=at)


def _html(template: str, status: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(rendered(template, run_address=_run_address, **values), status, _HEADERS)


def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, (NotFound, NotOwner)):  # Another owner's conversation looks like none at all.
        return _html("problem.html", 404, problem="There is no such conversation or message. It may have been deleted.")
    status = 400 if isinstance(error, (InvalidArgument, LimitExceeded)) else 500
    return _html("problem.html", status, problem=str(error))


def _script(db: Store, request: Request) -> Response:
    return Response(rendered("viewer.js"), headers=_HEADERS, media_type="text/javascript")


# The list


def _list(db: Store, request: Request) -> Response:
    query, problem = request.query_params, ""
    rows: list[tuple[ConversationInfo, SearchHit | None]] = []
    order = "cost" if query.get("cost") else query.get("order") or "newest"
    try:
        rows = list(islice(_rows(db, query, order), LIST_ROWS + 1))
    except (InvalidArgument, LimitExceeded, NotOwner) as error:
        problem = str(error)
    words = re.findall(r"\w{3,}", query.get("q", ""))
    kept = {name: query.getlist(name) for name in query if name != "after"}
    return _html(
        "list.html",
        400 if problem else 200,
        query=query,
        order=order,
        problem=problem,
        rows=rows[:LIST_ROWS],
        has_more=len(rows) > LIST_ROWS,
        opening=partial(_opening, db),
        address=lambda **changes: _address("./", **kept | changes),
        words=re.compile(f"({'|'.join(words) or '(?!)'})", re.IGNORECASE),
    )


def _rows(db: Store, query: QueryParams, order: Any) -> Iterator[tuple[ConversationInfo, SearchHit | None]]:
    """The conversations that the address asks for or, in a search, the hits in those."""
    whose: dict[str, Any] = {"owner": query["owner"]} if query.get("owner") else {}
    filters: dict[str, Any] = {name: time_in(query[name]) for name in ("since", "until") if query.get(name)}
    if metadata := metadata_in(filter(None, query.getlist("metadata"))):
        filters["metadata"] = metadata
    if query.get("tool") or query.get("failed"):
        filters["failed"] = query.get("tool") or True
    try:
        least_cost = float(query.get("cost") or 0)
    except ValueError:
        raise InvalidArgument("give the cost as a number of dollars, such as 0.25.") from None
    after, text = query.get("after") or None, query.get("q", "").strip()

    def is_dear(info: ConversationInfo) -> bool:
        return (info.cost or 0) >= least_cost

    if not text:
        infos = db.conversations(order=order, limit=LIST_ROWS + 1, after=after, **whose, **filters)
        yield from ((info, None) for info in takewhile(is_dear, infos))
        return

    @cache
    def info_of(id: str) -> ConversationInfo:
        return db.conversation(id).info()

    limit = None if filters or least_cost else LIST_ROWS + 1
    hits = db.search(text, order="best", limit=limit, after=after, **whose)
    listed = {info.id for info in db.conversations(totals=False, **whose, **filters)} if filters and hits else None
    for hit in hits:
        top = hit.conversation_id
        while limit is None and (parent := db.conversation(top).info(totals=False).parent):
            top = parent
        if (listed is None or top in listed) and is_dear(info_of(top)):
            yield info_of(hit.conversation_id), hit


def _opening(db: Store, info: ConversationInfo) -> str:
    """The user's first words, which say what a conversation without a title is about."""
    messages = db.conversation(info.id).messages(stop=_OPENING_MESSAGES)
    return gist(next(filter(None, (message.text() for message in messages if message.role == "user")), ""))


# A run


def _run(db: Store, request: Request) -> Response:
    """The script asks again with the page's stamp, and gets no page while that holds."""
    chat = db.conversation(request.query_params.get("id", ""), create=False)
    draft: Any = None
    with suppress(InvalidArgument):  # Its format may be one that only the host has registered.
        draft = chat.draft()
    state = ascii((chat.info(), chat.children(totals=False), draft))
    stamp = f'"{hashlib.blake2s(state.encode()).hexdigest()}"'
    if request.headers.get("If-None-Match") == stamp:
        return Response(status_code=304, headers=_HEADERS)
    start = _position(chat, request.query_params.get("at") or "0") // PAGE_MESSAGES * PAGE_MESSAGES
    overview = chat.overview(start=start, stop=start + PAGE_MESSAGES)
    failed = chat.tool_calls(status="error", limit=_MOST_FAILURES) if overview.earlier or overview.later else []
    elsewhere = [
        ShownOutput(call.ref, (call.output_position or 0, 0), call.call.name, call.output, failed=True)
        for call in failed
        if call.output and call.output_position not in range(start, start + PAGE_MESSAGES)
    ]
    page = Page(overview, file_of=_run_address, links_to_parent=True, elsewhere=elsewhere)
    page.sent_link = lambda position: _address("sent", id=chat.id, at=position)
    if overview.earlier:
        opening = chat.messages(stop=_OPENING_MESSAGES)
        page.system_messages = len(list(takewhile(lambda message: message.role == "system", opening)))
    return _html("run.html", page=page, overview=overview, no_window="", layout="viewer.html", start=start, stamp=stamp)


def _position(chat: Conversation, at: str) -> int:
    """Of the message on whose page a place is: a position, the anchor of something on a page, or the ``end``."""

    def last_before(stop: int | None) -> int:
        return next((entry.position for entry in chat.entries(stop=stop, last=1)), 0)

    def time_at(position: int) -> int:
        entries = chat.entries(stop=position + 1, last=1)
        return as_microseconds(entries[0].created_at) if entries else 0

    last = last_before(None)
    if at == "end":
        return last
    if not (anchor := _ANCHOR.match(at)):
        raise InvalidArgument("at must be a message's position, such as 120, or end.")
    kind, number = anchor[1], int(anchor[2])
    if kind == "r":
        return bisect_left(range(last), number, key=time_at)
    position = min(number + (kind == "s"), last)
    is_on_a_page = last_before(position + 1) >= position // PAGE_MESSAGES * PAGE_MESSAGES
    later = None if is_on_a_page else chat.overview(start=position, stop=position).later  # A prune left a gap here.
    return later.position if later else position


def _sent(db: Store, request: Request) -> Response:
    chat = db.conversation(request.query_params.get("id", ""), create=False)
    position = _position(chat, request.query_params.get("at", ""))
    overview = chat.overview(start=position, stop=position + PAGE_MESSAGES)
    if position not in overview.windows or (window := chat.seen(position)) is None:
        return _html("problem.html", 404, problem=f"Message {position} has no record of the request that it answered.")
    if "json" in request.query_params:
        return Response(dumps(window.request), headers=_HEADERS, media_type="application/json")
    # Of a reply in several messages, the first has the record and the last has the usage.
    messages = [entry.message for entry in overview.path.entries]
    of_reply = takewhile(lambda message: message.role == "assistant", messages)
    reply = next((message for message in of_reply if message.usage), messages[0])
    return _html("sent.html", overview=overview, position=position, window=window, reply=reply)
