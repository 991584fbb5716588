"""Headless Chromium, driven over a pair of pipes by the DevTools protocol. It opens no port."""

import json
import os
import select
import subprocess

PATIENCE_SECONDS = 120


class Browser:
    """One tab. `fetched` lists every address that its page asked for, other than `data:` ones."""

    def __init__(self, program, profile):
        (commands, self._commands), (self._answers, answers) = os.pipe(), os.pipe()
        options = "--headless --no-sandbox --disable-gpu --disable-background-networking"
        options += " --no-first-run --no-proxy-server --remote-debugging-pipe"
        self._process = subprocess.Popen(
            [
                # Chromium reads descriptor 3, and writes to 4.
                *("sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"),
                *(program, *options.split(), f"--user-data-dir={profile}"),
                "--host-resolver-rules=MAP * ~NOTFOUND",
            ],
            stdin=commands,
            stdout=answers,
        )
        os.close(commands)
        os.close(answers)
        self._unread, self._count, self._session, self._events = b"", 0, {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._commands)  # which makes it quit
        try:
            self._process.wait(PATIENCE_SECONDS)
        finally:
            self._process.kill()
            os.close(self._answers)

    def open(self, path):
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        self._call("Network.enable")
        self._call("Page.enable")
        self._call("Emulation.setFocusEmulationEnabled", enabled=True)
        self._events.clear()
        self._call("Page.navigate", url=path.as_uri())
        self._evaluate(
            "new Promise(done => document.readyState === 'complete' ? done() : onload = done)"
            ".then(() => null)"
        )

    @property
    def fetched(self):
        requests = [e for e in self._events if e["method"] == "Network.requestWillBeSent"]
        addresses = [request["params"]["request"]["url"] for request in requests]
        return [address for address in addresses if not address.startswith("data:")]

    def text(self, selector):
        return self._evaluate(f"document.querySelector({json.dumps(selector)}).textContent")

    def click(self, selector):
        """With the mouse, so that whatever covers the element takes the click."""
        x, y = self._evaluate(
            f"""(element => {{
                element.scrollIntoView({{block: "center"}});
                const box = element.getBoundingClientRect();
                return [box.x + box.width / 2, box.y + box.height / 2];
            }})(document.querySelector({json.dumps(selector)}))"""
        )
        for kind in ("mousePressed", "mouseReleased"):
            self._call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def pasted(self):
        """What the clipboard holds."""
        self._evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
        self._call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
        return self._evaluate("document.activeElement.value")

    def _evaluate(self, expression):
        answer = self._call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def _call(self, method, **parameters):
        self._count += 1
        message = {"id": self._count, "method": method, "params": parameters, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self._read()):
            self._events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._answers], [], [], PATIENCE_SECONDS)[0], "Chromium hangs"
            chunk = os.read(self._answers, 1 << 20)
            assert chunk, "Chromium has quit"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)
