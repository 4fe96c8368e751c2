"""A support chat on FastAPI. The store is its only database, and all that its workers share.

python examples/chat_app [--db chat.db] [--port 8000] [--url http://127.0.0.1:8080/v1 --model NAME]
"""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote

from fastapi import Cookie, Depends, FastAPI, Form, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse, StreamingResponse
from fastapi.templating import Jinja2Templates
from starlette.background import BackgroundTask

from store import (
    Conflict,
    Conversation,
    Draft,
    Message,
    NotFound,
    NotOwner,
    Policy,
    Slots,
    Store,
    StoreError,
    ToolOutput,
)

PAGE = 20
REFUND = {
    "type": "function",
    "function": {
        "name": "refund",
        "description": "Pay the customer back. The customer is asked first.",
        "parameters": {"type": "object", "properties": {"euros": {"type": "number"}}, "required": ["euros"]},
    },
}
Text = Annotated[str, Form(min_length=1)]
Version = Annotated[int, Form()]
"""The version that the page showed. A second click, or a stale tab, then changes nothing."""


def refund(euros: float) -> str:
    return f"Refunded {euros:.2f} euros."


def make_app(db: Store, create: Callable[..., Any], model: str) -> FastAPI:
    """``create`` is a client's ``chat.completions.create``."""
    app, templates, slots = FastAPI(openapi_url=None), Jinja2Templates(Path(__file__).parent), Slots()
    policy = Policy(8_000, "openai-chat", model=model, system="You trace lost luggage.", tools=[REFUND])

    def signed_in(name: Annotated[str, Cookie()] = "") -> str:
        """Anyone can claim any name here. Put your own sign-in in its place."""
        if not name:
            raise HTTPException(303, headers={"Location": "/sign-in"})
        return unquote(name)

    User = Annotated[str, Depends(signed_in)]

    def own_chat(id: str, user: User) -> Conversation:
        return db.conversation(id, owner=user, create=False)

    Chat = Annotated[Conversation, Depends(own_chat)]

    def page(request: Request, status: int = 200, **shown: Any) -> HTMLResponse:
        return templates.TemplateResponse(request, "page.html", shown, status)

    def back_to(chat: Conversation, then: BackgroundTask | None = None) -> RedirectResponse:
        return RedirectResponse(f"/chats/{chat.id}#end", 303, background=then)

    def answer(chat: Conversation) -> RedirectResponse:
        """Ask the model, unless a call still waits for the user."""
        if chat.tool_calls(status="waiting"):
            return back_to(chat)
        start = chat.entries(last=1)[0].position
        events = chat.stream(policy, create, stream=True, stream_options={"include_usage": True})
        next(events, None)  # A server that is down fails here, where the user is told.
        return back_to(chat, BackgroundTask(finish, chat, events, start))

    def finish(chat: Conversation, events: Iterator[Any], start: int) -> None:
        """It runs after the response has gone out, so that closing or reloading the page does not end the reply."""
        with suppress(Conflict):  # The user pressed Stop, or went on.
            for _ in events:
                pass
            for exchange in chat.tool_calls(status="pending"):
                if exchange.position > start:  # An older one was approved, and may have run.
                    chat.mark(exchange.ref, "waiting")

    @app.exception_handler(StoreError)
    def failed(request: Request, error: Exception) -> HTMLResponse:
        if isinstance(error, NotFound | NotOwner):
            return page(request, 404, error="There is no such conversation or message.")
        if isinstance(error, Conflict):
            return page(request, 409, error="The conversation has changed since this page was loaded.")
        if isinstance(error, ValueError):
            return page(request, 400, error=str(error))
        raise error

    @app.exception_handler(Exception)
    def broke(request: Request, error: Exception) -> HTMLResponse:
        """Most often the model's server is down. The error is still logged."""
        return page(request, 500, error="Something went wrong. Open the conversation, and ask again.")

    @app.get("/sign-in")
    def sign_in_form(request: Request) -> HTMLResponse:
        return page(request)

    @app.post("/sign-in")
    def sign_in(name: Text) -> RedirectResponse:
        response = RedirectResponse("/", 303)
        response.set_cookie("name", quote(name), httponly=True, samesite="lax")
        return response

    def sidebar(user: User, after: str | None = None) -> dict[str, Any]:
        chats = db.conversations(owner=user, limit=PAGE + 1, after=after)
        older = chats[PAGE - 1].cursor if len(chats) > PAGE else None
        return {"user": user, "chats": chats[:PAGE], "older": older, "bill": db.usage(by="model", owner=user)}

    Sidebar = Annotated[dict[str, Any], Depends(sidebar)]

    @app.get("/")
    def home(request: Request, sidebar: Sidebar) -> HTMLResponse:
        return page(request, **sidebar)

    @app.get("/chats/{id}")
    def show(request: Request, chat: Chat, sidebar: Sidebar) -> HTMLResponse:
        while True:
            info, entries, calls = chat.info(), chat.entries(), chat.tool_calls()
            # A reply can be stored between these reads. The page's forms would then carry a version that is refused.
            if chat.info().version == info.version:
                break
        others = {one.id: [other.id for other in chat.branches(one.position)] for one in entries if one.branches > 1}
        return page(request, **sidebar, info=info, entries=entries, calls=calls, others=others, render=slots.render)

    @app.get("/chats/{id}/follow")
    def follow(chat: Chat, start: int, version: int) -> StreamingResponse:
        """Server-sent events. The browser connects again whenever they end."""

        def events() -> Iterator[str]:
            yield "retry: 100\n\n"
            for news in chat.follow(start, timeout=1):
                if not isinstance(news, Draft):
                    break
                html = "".join(slots.render(block) for message in news.messages for block in message.blocks())
                yield f"data: {json.dumps(html)}\n\n"
            if chat.info().version != version:
                yield "event: changed\ndata:\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    @app.post("/chats/{id}/stop")
    def stop(chat: Chat) -> RedirectResponse:
        chat.interrupt()
        return back_to(chat)

    @app.post("/chats")
    def begin(user: User, text: Text) -> RedirectResponse:
        chat = db.conversation(uuid.uuid4().hex, owner=user)
        chat.append(Message("user", text))
        chat.update(title=text[:60])
        return answer(chat)

    @app.post("/chats/{id}/say")
    def say(chat: Chat, text: Text, version: Version) -> RedirectResponse:
        chat.append(Message("user", text), expect=version)
        for exchange in chat.tool_calls(status="waiting"):  # The user has moved on without approving.
            chat.mark(exchange.ref, "void")
        return answer(chat)

    @app.post("/chats/{id}/edit/{message}")
    def edit(chat: Chat, message: str, text: Text, version: Version) -> RedirectResponse:
        chat.append(Message("user", text), at=chat.entry(message).position, keep=True, expect=version)
        return answer(chat)

    @app.post("/chats/{id}/regenerate/{position}")
    def regenerate(chat: Chat, position: int, version: Version) -> RedirectResponse:
        chat.truncate(max(1, position), keep=True, expect=version)
        return answer(chat)

    @app.post("/chats/{id}/switch/{message}")
    def switch(chat: Chat, message: str) -> RedirectResponse:
        chat.switch(message)
        return back_to(chat)

    @app.post("/chats/{id}/rate/{message}/{rating}")
    def rate(chat: Chat, message: str, rating: Literal["good", "bad"]) -> RedirectResponse:
        chat.annotate(message, {"rating": rating})
        return back_to(chat)

    @app.post("/chats/{id}/calls/{ref}/{decision}")
    def decide(chat: Chat, ref: str, decision: Literal["approve", "decline"], version: Version) -> RedirectResponse:
        call = next((one.call for one in chat.tool_calls(status="waiting") if one.ref == ref), None)
        if call is None:
            raise Conflict("The call is not waiting.")
        # Of two clicks, only one gets past this line, so the tool runs once.
        chat.mark(ref, "pending" if decision == "approve" else "void", expect=version)
        if decision == "approve":
            try:
                output, is_error = {"refund": refund}[call.name](**call.args), None
            except Exception as error:  # The model can often put its call right.
                output, is_error = repr(error), True
            chat.append(Message("tool", ToolOutput(call.name, output, is_error, call.call_id)))
        return answer(chat)

    @app.post("/chats/{id}/delete")
    def delete(chat: Chat) -> RedirectResponse:
        chat.delete()
        return RedirectResponse("/", 303)

    return app
