"""Ready counters for ``window(counter=...)``."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from store.errors import StoreError
from store.model.message import MESSAGE_OVERHEAD, Message
from store.model.parts import part_tokens

if TYPE_CHECKING:
    from tiktoken import Encoding


def tiktoken_counter(encoding: "str | Encoding" = "o200k_base") -> Callable[[Message], int]:
    """A counter that tokenizes text with tiktoken, and counts overheads and media as the estimate does.

    ``encoding`` is the name of an encoding or of an OpenAI model, or an ``Encoding``. tiktoken downloads a vocabulary
    on first use, unless ``TIKTOKEN_CACHE_DIR`` holds it.
    """
    encode = (_load(encoding) if isinstance(encoding, str) else encoding).encode_ordinary

    def count(text: str) -> int:
        return len(encode(text))

    return lambda message: MESSAGE_OVERHEAD + sum(part_tokens(part, count) for part in message.content)


def _load(name: str) -> "Encoding":
    try:
        import tiktoken
    except ImportError as error:
        raise StoreError("tiktoken is missing. Install transcript-store with its tiktoken extra.") from error
    known = tiktoken.list_encoding_names()
    try:
        return tiktoken.get_encoding(name) if name in known else tiktoken.encoding_for_model(name)
    except KeyError:
        raise StoreError(f"tiktoken knows no encoding or model {name!r}. Name one of {', '.join(known)}.") from None
    except (OSError, ValueError) as error:
        raise StoreError(
            f"tiktoken could not load the vocabulary for {name!r}. "
            "Without a network, set TIKTOKEN_CACHE_DIR to a directory that holds it."
        ) from error
