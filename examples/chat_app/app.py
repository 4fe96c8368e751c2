"""A support chat on FastAPI. The store is its only database, and all that its workers share.

python examples/chat_app [--db chat.db] [--port 8000] [--url http://127.0.0.1:8080/v1 --model NAME]
"""

import json
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote

from fastapi import Cookie, Depends, FastAPI, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from fastapi.templating import Jinja2Templates
from starlette.background import BackgroundTask

from store import Conflict, Conversation, Draft, Message, NotFound, NotOwner, Policy, Slots, Store, StoreError

PAGE = 20
NO_REPLY = Message("assistant", [], stop_reason="interrupted")
Text = Annotated[str, Form(min_length=1)]
Key = Annotated[uuid.UUID, Form()]
"""Made for each page, so that a form which is sent twice adds one message."""
Version = Annotated[int, Form()]
"""The version that the page showed. A second click, or a stale tab, then changes nothing."""


def refund(euros: float) -> str:
    """Pay the customer back. The customer is asked first."""
    return f"Refunded {euros:.2f} euros."


def is_busy(chat: Conversation) -> bool:
    """Whether the model or a tool comes next, and not the user."""
    for last in chat.entries(last=1):
        if last.message.role == "user" or not chat.tool_calls(status="waiting"):
            calls = chat.tool_calls(start=last.position)
            return last.message.role != "assistant" or any(one.decision or one.status != "void" for one in calls)
    return False


def make_app(db: Store, create: Callable[..., Any], model: str) -> FastAPI:
    """``create`` is a client's ``chat.completions.create``."""
    app, templates, slots = FastAPI(openapi_url=None), Jinja2Templates(Path(__file__).parent), Slots()
    policy = Policy(8_000, "openai-chat", model=model, system="You trace lost luggage.", tools=[refund], ask={"refund"})

    def signed_in(name: Annotated[str, Cookie()] = "") -> str:
        """Anyone can claim any name here. Put your own sign-in in its place."""
        if not name:
            raise HTTPException(303, headers={"Location": "/sign-in"})
        return unquote(name)

    User = Annotated[str, Depends(signed_in)]

    def own_store(user: User) -> Store:
        """All that a handler is given, so that none can reach another user's conversations."""
        return db.for_owner(user)

    Mine = Annotated[Store, Depends(own_store)]

    def own_chat(id: str, mine: Mine) -> Conversation:
        return mine.conversation(id, create=False)

    Chat = Annotated[Conversation, Depends(own_chat)]

    def page(request: Request, status: int = 200, **shown: Any) -> Response:
        headers = {"Cache-Control": "no-store"}  # Or Back would show the chat of whoever was signed in before.
        return templates.TemplateResponse(request, "page.html", shown | {"key": uuid.uuid4()}, status, headers)

    def back_to(chat: Conversation, *, to_answer: bool = False) -> Response:
        """The agent runs once the response has gone out, so that closing or reloading the page does not end it."""
        then = BackgroundTask(run_agent, chat) if to_answer else None
        return RedirectResponse(f"/chats/{chat.id}#end", 303, background=then)

    def run_agent(chat: Conversation) -> None:
        with suppress(Conflict, NotFound):  # The user pressed Stop, went on, or deleted the conversation.
            while chat.run_tools(policy) == "ready":
                version = chat.info(totals=False).version
                try:
                    for _ in chat.stream(policy, create, stream=True):
                        pass
                except (Conflict, NotFound):
                    raise
                except Exception:
                    logging.exception("The model failed.")
                if chat.info(totals=False).version == version:  # Nothing came, and every page must be able to tell.
                    chat.append(NO_REPLY, expect=version)

    @app.exception_handler(StoreError)
    def failed(request: Request, error: Exception) -> Response:
        if isinstance(error, NotFound | NotOwner):
            return page(request, 404, error="There is no such conversation or message.")
        if isinstance(error, Conflict):
            return RedirectResponse(f"/chats/{id}?stale#end" if (id := request.path_params.get("id")) else "/", 303)
        if isinstance(error, ValueError):
            return page(request, 400, error=str(error))
        raise error

    @app.get("/sign-in")
    def sign_in_form(request: Request) -> Response:
        return page(request)

    @app.post("/sign-in")
    def sign_in(name: Text) -> Response:
        response = RedirectResponse("/", 303)
        response.set_cookie("name", quote(name), httponly=True, samesite="lax")
        return response

    def sidebar(user: str, mine: Store, after: str | None) -> dict[str, Any]:
        chats = mine.conversations(limit=PAGE + 1, after=after)
        older = chats[PAGE - 1].cursor if len(chats) > PAGE else None
        return {"user": user, "chats": chats[:PAGE], "older": older, "bill": mine.usage(by="model")}

    @app.get("/")
    def home(request: Request, user: User, mine: Mine, after: str | None = None) -> Response:
        return page(request, **sidebar(user, mine, after))

    @app.get("/chats/{id}")
    def show(request: Request, chat: Chat, user: User, mine: Mine, after: str | None = None) -> Response:
        while True:
            info, entries, calls, busy = chat.info(totals=False), chat.entries(), chat.tool_calls(), is_busy(chat)
            # A reply can be stored between these reads. The page's forms would then carry a version that is refused.
            if chat.info(totals=False).version == info.version:
                break
        others = {one.id: [other.id for other in chat.branches(one.position)] for one in entries if one.branches > 1}
        shown = {"info": info, "entries": entries, "calls": calls, "busy": busy, "others": others}
        return page(request, **shown, **sidebar(user, mine, after), render=slots.render)

    @app.get("/chats/{id}/follow")
    def follow(chat: Chat, start: int, version: int) -> Response:
        """Server-sent events. The browser connects again whenever they end, until it gets an error."""

        def events() -> Iterator[str]:
            yield "retry: 500\n\n"
            with suppress(NotFound):
                for news in chat.follow(start, timeout=2):
                    if not isinstance(news, Draft):
                        break
                    html = "".join(slots.render(block) for message in news.messages for block in message.blocks())
                    yield f"data: {json.dumps(html)}\n\n"
                if chat.info(totals=False).version != version:
                    yield "event: changed\ndata:\n\n"

        chat.info(totals=False)  # Once the events have begun, it is too late to answer 404.
        return StreamingResponse(events(), media_type="text/event-stream")

    @app.post("/chats/{id}/stop")
    def stop(chat: Chat) -> Response:
        was_writing = chat.interrupt()
        if was_busy := is_busy(chat):  # The model has not said a word yet.
            chat.append(NO_REPLY)
        if was_writing or was_busy:
            chat.annotate(chat.entries(last=1)[0].id, {"stopped": True})
        return back_to(chat)

    @app.post("/chats")
    def begin(mine: Mine, text: Text, key: Key) -> Response:
        response = say(chat := mine.conversation(key.hex), text, key)
        chat.update(title=text[:60])
        return response

    @app.post("/chats/{id}/say")
    def say(chat: Chat, text: Text, key: Key) -> Response:
        return back_to(chat, to_answer=not chat.append(Message("user", text), key=key.hex).replayed)

    @app.post("/chats/{id}/edit/{message}")
    def edit(chat: Chat, message: str, text: Text, version: Version) -> Response:
        if chat.info(totals=False).version != version:  # After a first click, the message is on a branch.
            raise Conflict("The page is stale.")
        chat.append(Message("user", text), at=chat.entry(message).position, keep=True, expect=version)
        return back_to(chat, to_answer=True)

    @app.post("/chats/{id}/regenerate/{position}")
    def regenerate(chat: Chat, position: int, version: Version) -> Response:
        chat.truncate(max(1, position), keep=True, expect=version)
        return back_to(chat, to_answer=True)

    @app.post("/chats/{id}/switch/{message}")
    def switch(chat: Chat, message: str, version: Version) -> Response:
        chat.switch(message, expect=version)
        return back_to(chat, to_answer=True)

    @app.post("/chats/{id}/rate/{message}/{rating}")
    def rate(chat: Chat, message: str, rating: Literal["good", "bad"]) -> Response:
        chat.annotate(message, {"rating": rating})
        return back_to(chat)

    @app.post("/chats/{id}/calls/{token}/{decision}")
    def decide(chat: Chat, user: User, token: str, decision: Literal["approve", "decline"]) -> Response:
        chat.decide(token, decision == "approve", by=user)
        return back_to(chat, to_answer=True)

    @app.post("/chats/{id}/delete")
    def delete(id: str, mine: Mine) -> Response:
        mine.conversation(id).delete()
        return RedirectResponse("/", 303)

    return app
