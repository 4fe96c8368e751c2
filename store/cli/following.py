"""``show --follow``: messages as they come, and a reply while it is being written."""

from contextlib import AbstractContextManager

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from store.cli.terminal import visible
from store.cli.transcript import call_notes, print_entry, which_alternative
from store.model.parts import describe
from store.model.results import Draft, Entry
from store.repository.conversation import Conversation


def print_as_written(console: Console, chat: Conversation, start: int, *, full: bool) -> None:
    """Returns when the conversation is deleted."""
    with _OnATerminal(console) if console.is_terminal else _InAPipe(console) as writing:
        for news in chat.follow(start):
            if isinstance(news, Draft):
                writing.show(news)
                continue
            writing.clear()
            if isinstance(news, Entry):
                alternative = which_alternative(chat, news)
                print_entry(console, news, full=full, notes=call_notes(chat), alternative=alternative)
            else:
                console.print(Text(f"The messages from #{news.position} on were taken back.\n", "dim italic"))


def _heading(draft: Draft) -> Text:
    return Text.assemble((f"#{draft.position} assistant", "bold cyan"), ("  writing…", "dim"))


class _OnATerminal(Live):
    """Keeps redrawing the end of the draft in one place, where the finished message is later printed."""

    def __init__(self, console: Console) -> None:
        super().__init__(console=console, auto_refresh=False, transient=True)

    def show(self, draft: Draft) -> None:
        width, height = max(1, self.console.width - 2), max(1, self.console.height - 2)
        text = "\n".join(describe(part) for message in draft.messages for part in message.content)
        lines = Text(visible(text[-width * height :])).wrap(self.console, width)[-height:]
        self.update(Group(_heading(draft), Padding(Text("\n").join(lines), (0, 0, 0, 2))), refresh=True)

    def clear(self) -> None:
        self.update("", refresh=True)


class _InAPipe(AbstractContextManager["_InAPipe"]):
    """A pipe cannot redraw what was printed, so this prints only the text that is new."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._printed: str | None = None

    def __exit__(self, *error: object) -> None:
        self.clear()

    def show(self, draft: Draft) -> None:
        text = "\n".join(filter(None, (message.text() for message in draft.messages)))
        if self._printed is None or not text.startswith(self._printed):
            self.clear()
            self._console.print(_heading(draft), end="\n  ")
        new, self._printed = text.removeprefix(self._printed or ""), text
        self._console.print(visible(new).replace("\n", "\n  "), end="", soft_wrap=True)

    def clear(self) -> None:
        if self._printed is not None:
            self._console.print("\n")
        self._printed = None
