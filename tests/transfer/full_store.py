"""A store that uses every feature, and all that can be read from one."""

from contextlib import suppress

from msgspec.structs import replace

from harness.scripted import response
from store import Attempt, Message, NotFound, Policy, Text, ToolCall, ToolOutput, Usage, recall_tool
from tests.samples import answer, calls, every_kind_of_part, png, prose, says, system, task, user

POLICY = Policy(1500, "anthropic", system=prose(30), tools=[recall_tool("anthropic")])
COMPACTED = {"role": "assistant", "content": [{"type": "compaction", "content": "All is well."}]}


def reply(chat, text):
    window = chat.window(POLICY)
    return chat.append(response("anthropic", Text(text), window.tokens), format="anthropic", window=window).position


class Overloaded(Exception):
    status_code, code = 529, "overloaded_error"


def use_the_ledger(chat):
    usage = Usage(90, 80, 20, 10, *[1] * 10)
    broken_off = says(model="m", usage=usage, other_usage={"advisor": {"input_tokens": 5}}, stop_reason="interrupted")
    chat.append(replace(broken_off, response_id="msg_1"), requests=[Attempt().end(error=Overloaded())])
    chat.delete()


def use_the_tools(chat):
    """It leaves a call in each state that claims and decisions give."""

    def find(tag: str) -> str:
        return f"Bag {tag} is in Oslo."

    def refund(euros: int) -> str:
        return "Error: the till is shut."

    policy = Policy(1500, "anthropic", tools=[find, refund], ask={"refund"}, repeatable={"find"})
    asked = [ToolCall("find", {"tag": "A1"}, "find"), *(ToolCall("refund", {"euros": n}, f"r{n}") for n in range(5))]
    chat.append(user("Find my bag, and refund it."))
    chat.append(Message("assistant", asked), window=chat.window(policy))
    ran, declined, running, approved, _ = chat.tool_calls(status="waiting")
    chat.decide(ran, True, by="dee")
    chat.decide(declined, False, by="dee", reason="Once is enough.")
    assert chat.run_tools(policy) == "waiting"
    for call in (running, approved):
        chat.decide(call, True)
    assert chat.claim(running)
    assert [call.status for call in chat.tool_calls()] == ["ok", "error", "void", "running", "pending", "waiting"]


class Refused(Exception):
    status_code = 400


def use_send(chat):
    """A window with quotes, a refusal that is remembered, and a file that three messages hold."""

    def provider(**request):
        if "Zm9yZWlnbg==" in str(request):
            raise Refused("messages.1.content.0: Invalid `signature` in `thinking` block")
        return response("anthropic", Text("Better not."))

    photo = png()
    chat.append([Message("user", [Text("I am allergic to peanuts."), photo]), says("Noted.")])
    chat.append([message for day in range(12) for message in (user(f"Plan day {day}."), says(prose(60, day)))])
    chat.append(Message("user", [Text("Can I eat the peanut sauce?"), photo]))
    chat.append(response("anthropic", ToolCall("look", {}, "look"), thought="Zm9yZWlnbg=="), format="anthropic")
    chat.append(Message("tool", ToolOutput("look", [photo], call_id="look")))
    chat.send(Policy(900, "anthropic", model="m", keep_user=0, bring_back=0.2), provider)
    assert {"brought-back", "refused"} <= {edit.kind for edit in chat.seen(chat.info().messages - 1).edits}
    chat.append({"type": "user_input", "content": [{"type": "text", "text": "Thanks."}]}, format="gemini-interactions")


def fill(db):
    db.enable_search()
    chat = db.conversation("run", owner="ann")
    chat.append([system(), Message("user", "Where is my bag?", id="q1"), *task(3, 8)[1:]], key="first")
    chat.update(title='"Lost\0 bag', metadata={"desk": 3, "weight": float("inf")})
    chat.mark("m2p0", "error")
    chat.pin(4)
    reply(chat, "In Oslo.")
    chat.summarize("It was lost.", through=8)
    chat.append([user("Sure?"), calls("aside")], key="second")
    chat.mark("m10p0", "waiting")
    chat.append(user("Really?"), at=9, keep=True)
    chat.truncate(8, keep=True)
    reply(chat, "In Lisbon.")
    chat.annotate(8, {"rating": "good"})
    chat.summarize("It is found.", through=3)
    chat.append([user("Refund it."), calls("refund", "ask", "late", usage=Usage(9, 8, 7, 2)), answer("late")])
    chat.mark("m10p0", "waiting")
    chat.state.put("graph", "json", {"step": 1})
    chat.state.put("graph", "bytes", b"\0\xff")
    chat.state.put("graph", "large", {"guide": "x" * 20_000, "step": 2})
    chat.spend("summarizer", Usage(5, 4, 3, 2))
    helper = chat.child("helper", call="m10p1")
    helper.append(task(1, 3))
    helper.child("helper's helper").append(user())

    odd = db.conversation("odd/ü\u2028", owner="bob")
    odd.append(every_kind_of_part())
    odd.append(COMPACTED, format="anthropic")
    pruned = db.conversation("pruned")
    pruned.append([*task(3, 30), says(), *task(1, 3, "d")])
    assert pruned.prune(90)
    pruned.fork("fork").delete()
    assert pruned.redact("Lisbon")
    db.conversation("empty").state.put("n", "k", None)
    use_the_ledger(db.conversation("deleted", owner="ann"))
    use_the_tools(db.conversation("tools", owner="ann"))
    use_send(sent := db.conversation("sent", owner="bob"))
    sent.fork("sent again")
    db.state(owner="ann").put("memory", "likes", ["aisle"])
    db.state(owner="cy").put("memory", "photo", b"\x89PNG")


def everything(db):
    """Through the public methods alone."""
    found, waiting = {}, db.conversations()
    while waiting:
        chat = db.conversation((info := waiting.pop()).id)
        waiting += chat.children()
        entries, alternatives = chat.entries(), []
        for position in range(20):
            with suppress(NotFound):
                alternatives += [(one, one.id, one.branches) for one in chat.branches(position)]
        seen = [chat.seen(entry.position) for entry in entries]
        found[info.id] = (
            chat.info(),
            [(entry, entry.id, entry.branches) for entry in entries],
            alternatives,
            chat.tool_calls(),
            chat.summary(),
            [window and (window.request, window.exact) for window in seen],
            chat.window(POLICY).request,
            [chat.state.list(namespace) for namespace in ("graph", "n")],
        )
    owners = [db.state(owner=owner).list("memory") for owner in ("ann", "cy")]
    spending = [db.usage(by=by) for by in ("model", "owner", "conversation", "day")]
    return found, owners, spending, db.requests(), [db.search("my bag", order=order) for order in ("newest", "best")]
