"""Looking into providers' JSON without the readers that are under test."""


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def signatures_in(value):
    keys = ("signature", "thoughtSignature", "thought_signature", "encrypted_content")
    found = [one[key] for one in objects_in(value) for key in keys if one.get(key)]
    return found + [one["data"] for one in objects_in(value) if one.get("type") == "redacted_thinking"]
