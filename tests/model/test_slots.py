import pytest

from store import Citation, Data, InlineData, InvalidArgument, Resource, Slots, Text, ToolCall
from tests.samples import png

ATTACK = '"><script>alert(1)</script>'


def test_a_registered_slot_renders_and_any_other_shows_as_json():
    slots = Slots()
    slots.register("map", lambda value: f"<b>{value['lat']}</b>")

    assert slots.render(Data("map", {"lat": 38})) == "<b>38</b>"
    assert "{&quot;lat&quot;:38}" in slots.render(Data("chart", {"lat": 38}))


@pytest.mark.parametrize(
    ("found", "shown"),
    [
        ("/files/r1", '<img class="resource" src="/files/r1"'),
        (png(), 'src="data:image/png;base64,'),
        (None, "[image/png resource r1]"),
        ("javascript:alert(1)", "[image/png resource r1]"),
        (InlineData("image/svg+xml", b"<svg/>"), "application/octet-stream"),
    ],
)
def test_a_resource_is_shown_from_where_the_host_says(found, shown):
    assert shown in Slots(resolve=lambda resource: found).render(Resource("r1", "image/png"))


def test_text_is_markdown_and_a_citation_is_a_link():
    assert Slots().render(Text("**late**")) == "<p><strong>late</strong></p>\n"
    assert '<a href="https://example.org/log"' in Slots().render(Citation("d", "Log", "https://example.org/log"))


@pytest.mark.parametrize(
    "block",
    [
        Text(ATTACK),
        Text("[a](javascript:alert(1)) ![b](https://example.org/pixel.png)"),
        Data(ATTACK, ATTACK),
        Resource(ATTACK, ATTACK),
        Citation(ATTACK, ATTACK, "javascript:alert(1)", ATTACK),
        Citation("d", "Log", "https://example.org/" + ATTACK),
    ],
)
def test_stored_text_stays_text(block):
    html = Slots().render(block)

    assert not any(active in html for active in ("<script", "<img", 'href="javascript'))


def test_what_is_no_block_is_refused():
    with pytest.raises(InvalidArgument, match=r"message\.blocks"):
        Slots().render(ToolCall("find", {}))
