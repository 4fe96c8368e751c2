"""What differs between the models behind Converse."""

import re

_MAKER = re.compile(
    r"\b(anthropic|amazon|meta|mistral|cohere|ai21|deepseek|writer|qwen|openai|google|moonshot|moonshotai|minimax|zai"
    r"|nvidia|xai)\.\w"
)
_CACHING = re.compile(r"amazon\.nova|anthropic\.claude-(?!v\d|instant|3-(haiku|sonnet|opus|5-sonnet))")


def maker_of(model: str | None) -> str | None:
    """The maker that a model id names. ``None`` if it names none, as with the ARN of an inference profile."""
    return found[1] if (found := _MAKER.search(model or "")) else None


def takes_cache_points(model: str | None) -> bool:
    """Models that do not cache refuse a request with a cache point. An unknown model is taken to be Claude."""
    return maker_of(model) is None or bool(_CACHING.search(model or ""))


def tool_prompt(model: str | None) -> int:
    """The tokens of the instructions that Nova gets with its tools, as its recorded usage shows them."""
    return 0 if "amazon.nova" not in (model or "") else 850 if re.search(r"nova-\d", model or "") else 370
