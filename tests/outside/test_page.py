"""The status page, driven in headless Chromium. SCREENSHOT names a PNG file to save it to."""

import base64
import json
import os
import random
import shutil
import time
import unittest
from pathlib import Path

from servers import TOKEN, Lab, fetch, free_port

FLAGS = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync --window-size=1240,1260"
MARKUP = "/missing/<img src=x onerror=document.title='run'>"


class Browser:
    def __init__(self, lab):
        self.port, self.session = free_port(), ""
        lab.start("chromedriver", ["chromedriver", f"--port={self.port}"], None, self.port)
        flags = [
            *FLAGS.split(),
            f"--user-data-dir={lab.folder}/profile",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        options = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}
        self.session = "/" + self.call("", {"capabilities": {"alwaysMatch": options}})["sessionId"]
        lab.callback(fetch, self.port, f"/session{self.session}", "DELETE")

    def call(self, path, body=None):
        sent = None if body is None else json.dumps(body).encode()
        status, answer = fetch(self.port, f"/session{self.session}{path}", "POST" if sent else "GET", sent)
        assert status == 200, answer
        return json.loads(answer)["value"]

    def on(self, selector, action, body=None):
        (element,) = self.call("/element", {"using": "css selector", "value": selector}).values()
        return self.call(f"/element/{element}/{action}", body)

    def submit(self, form, field, text):
        self.on(f"#{form} [name={field}]", "clear", {})
        self.on(f"#{form} [name={field}]", "value", {"text": text})
        self.on(f"#{form} button", "click", {})

    def shows(self, selector, text, meanwhile=lambda: time.sleep(0.05)):
        deadline = time.monotonic() + 60
        while text not in (shown := self.on(selector, "text")):
            assert time.monotonic() < deadline, f"{selector} shows {shown!r}"
            meanwhile()


class Page(unittest.TestCase):
    def test_it_shows_the_fleet_drives_the_api_and_keeps_markup_as_text(self):
        with Lab(pin=False) as lab:
            origin, redis = lab.quick_origin(), lab.redis()
            account = '[[routes]]\nname = "account"\npath = "/private/{*rest}"\norigin = "api"'
            node, _ = (lab.levee(origin, redis, route=account) for _ in range(2))
            browser, draw = Browser(lab), random.Random(1)

            def traffic():
                for _ in range(draw.randrange(20, 60)):
                    fetch(node.port, f"/fresh/1024/product-{int(draw.paretovariate(0.5))}")
                fetch(node.port, "/private/100/me")
                time.sleep(0.05)

            browser.call("/url", {"url": f"http://127.0.0.1:{node.second_port}/"})
            browser.submit("sign-in", "token", "wrong")
            browser.shows("#trouble", "The token is wrong")
            browser.submit("sign-in", "token", TOKEN)
            browser.shows("#nodes", "live")
            browser.shows("#hot", "/fresh/1024/product-1", traffic)
            browser.shows("#ratio-now", "%", traffic)
            browser.shows("#routes", "no-store")

            browser.submit("warm", "urls", f"/fresh/100/warmed\n{MARKUP}")
            browser.shows(
                "#warm output",
                f"done: 1 stored, 0 skipped and 1 failed, of 2\n{MARKUP}: the origin answered 404",
            )
            self.assertEqual(browser.call("/elements", {"using": "css selector", "value": "img"}), [])
            self.assertEqual(browser.call("/title"), "Levee")
            browser.submit("explain", "url", "/fresh/100/warmed")
            browser.shows("#explain output", "stored, and fresh")
            browser.submit("purge", "target", "/fresh/100/warmed")
            browser.shows("#purge output", "Purged on 2 of 2 nodes")
            browser.submit("explain", "url", "/fresh/100/warmed")
            browser.shows("#explain output", "not stored")

            if screenshot := os.environ.get("SCREENSHOT"):
                for _ in range(300):
                    traffic()
                Path(screenshot).write_bytes(base64.b64decode(browser.call("/screenshot")))
