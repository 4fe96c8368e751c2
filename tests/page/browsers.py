"""One tab of Chromium or of Firefox, behind the same few methods."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

from websockets.sync.client import connect

from harness.missing import missing

_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,  # So that none of its background services can look anything up.
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "layout.css.prefers-color-scheme.content-override": 0,  # Dark, since Chromium's tab is light.
}
_FIREFOX_KEYS = {"Tab": "\ue004", "Enter": "\ue007"}


class Tab:
    """Subclasses have ``go``, ``reload``, ``resize``, ``run``, ``press`` and ``click_at``."""

    def open(self, url, width=1000):
        self.go("about:blank")
        self.resize(width, 700)
        self.go(url)
        self.settle()
        return self

    def settle(self):
        self.run("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => done(0))))")

    def each(self, selector, expression):
        """The expression's value for each matching element, which it knows as ``e``."""
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def texts(self, selector):
        return self.each(selector, "e.innerText.trim()")

    def box(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")[0]

    def _middle(self, selector):
        box = self.each(selector, "e.getClientRects()[0]?.toJSON() ?? null")[0]
        return box and (round(box["x"] + box["width"] / 2), round(box["y"] + min(box["height"] / 2, 10)))

    def sees(self, selector):
        """Whether the first match is on the screen, and neither covered nor clipped."""
        point = self._middle(selector)
        return bool(point) and self.each(selector, f"e.contains(document.elementFromPoint(...{list(point)}))")[0]

    def click(self, selector):
        self.run(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'center'}}) ?? 0")
        assert self.sees(selector), selector
        self.click_at(*self._middle(selector))
        self.settle()


class Chromium(Tab):
    def __init__(self, page):
        self.go, self.reload, self.run = page.goto, page.reload, page.evaluate
        self.press, self.click_at = page.keyboard.press, page.mouse.click
        self.resize = lambda width, height: page.set_viewport_size({"width": width, "height": height})


class Firefox(Tab):
    """Over WebDriver BiDi, which Firefox speaks itself. Playwright needs commands that Debian's build lacks."""

    def __init__(self, socket):
        self._socket, self._ids = socket, count()
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        answer = json.loads(self._socket.recv(timeout=120))  # No event is subscribed to, so this is the answer.
        assert answer["type"] == "success", answer
        return answer["result"]

    def go(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def reload(self):
        self._send("browsingContext.reload", context=self._context, wait="complete")

    def resize(self, width, height):
        self._send("browsingContext.setViewport", context=self._context, viewport={"width": width, "height": height})

    def run(self, expression):
        script = f"Promise.resolve({expression}).then(JSON.stringify)"
        found = self._send("script.evaluate", expression=script, target={"context": self._context}, awaitPromise=True)
        assert found["type"] == "success", found
        return json.loads(found["result"]["value"])

    def _act(self, device, *actions):
        self._send(
            "input.performActions", context=self._context, actions=[{"type": device, "id": device, "actions": actions}]
        )

    def press(self, key):
        self._act("key", *({"type": move, "value": _FIREFOX_KEYS[key]} for move in ("keyDown", "keyUp")))

    def click_at(self, x, y):
        press = ({"type": move, "button": 0} for move in ("pointerDown", "pointerUp"))
        self._act("pointer", {"type": "pointerMove", "x": x, "y": y}, *press)


@contextmanager
def firefox(profile):
    path = shutil.which("firefox-esr") or shutil.which("firefox") or missing("Firefox")
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _FIREFOX_PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    log = profile / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {"HOME": str(profile)})
    try:
        with connect(_address(process, log) + "/session", proxy=None, max_size=None, open_timeout=120) as socket:
            yield Firefox(socket)
    finally:
        process.terminate()
        process.wait()


def _address(process, log):
    for _ in range(1200):
        if found := re.search(r"listening on (ws://127\.0\.0\.1:\d+)\n", log.read_text(errors="replace")):
            return found[1]
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
            break
    raise RuntimeError(f"Firefox did not start:\n{log.read_text(errors='replace')}")
