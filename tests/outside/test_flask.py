"""Signed-in users of a Flask app, behind two nodes, never get each other's answers."""

import random
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from servers import Lab, free_port


def browser():
    client = requests.Session()
    client.trust_env = False
    return client


class Flask(unittest.TestCase):
    def setUp(self):
        lab, port = self.enterContext(Lab(pin=False)), free_port()
        command = [sys.executable, str(Path(__file__).with_name("flask_shop.py")), str(port)]
        app, redis = lab.start("Flask", command, None, port), lab.redis()
        route = 'ttl = "60s"\nstale_while_revalidate = "60s"'
        nodes = [lab.levee(app, redis, 'redis.timeout = "10s"', route=route) for _ in range(2)]
        self.nodes = [f"http://127.0.0.1:{node.port}" for node in nodes]

    def test_nobody_gets_anothers_answer(self):
        def visit(number):
            client, draw, name = browser(), random.Random(number), f"user-{number}"
            if number % 3 == 0:
                name = None
            elif number % 3 == 1:
                client.headers["Authorization"] = f"Bearer {name}"
            else:
                client.post(f"{self.nodes[0]}/login/{name}")
            for _ in range(100):
                path = draw.choice(["/account", "/settings", "/invoice", "/cart"])
                got = client.get(draw.choice(self.nodes) + path)
                self.assertEqual(got.json()["user"] if got.ok else got.status_code, name or 401, path)

        with ThreadPoolExecutor(9) as pool:
            list(pool.map(visit, range(9)))

    def test_public_pages_are_cached_in_each_form_until_a_write(self):
        client = browser()
        for name in ["clogs", "sandals"]:
            client.put(f"{self.nodes[0]}/products/1", json={"name": name})
            for node in self.nodes:
                for accept, body in [("text/html", f"<h1>{name}</h1>"), ("*/*", f'{{"name":"{name}"}}\n')]:
                    first, again = (
                        client.get(f"{node}/products/1", headers={"Accept": accept}) for _ in "12"
                    )
                    self.assertEqual([first.text, again.text], [body, body])
                    self.assertIn("hit", again.headers["Cache-Status"])
