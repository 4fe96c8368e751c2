"""Reading a page without a browser."""

import html
import re


def plain(markup):
    return html.unescape(re.sub("<[^>]*>", "", str(markup)))


def listed(page, id):
    """Where the items of a list at the top lead."""
    found = re.search(f'<ol id="{id}">.*?</ol>', page, re.DOTALL)
    return re.findall(r'<li>\s*<a href="#([^"]*)"', found[0]) if found else []


def broken_links(page):
    """The links within the page that lead nowhere, and the ids that it has twice."""
    seen, twice = {"top"}, set()
    for id in re.findall(r'<\w+ [^>]*?\bid="([^"]*)"', page):
        (twice if id in seen else seen).add(id)
    return twice | set(re.findall(r'<a [^>]*?href="#([^"]*)"', page)) - seen
