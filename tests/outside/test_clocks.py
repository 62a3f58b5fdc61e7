"""Nodes whose clocks disagree keep the promises. libfaketime shifts each one's wall clock."""

import os
import unittest
from pathlib import Path
from unittest.mock import patch

from fleet import calls
from servers import OPENER, Lab


class Clocks(unittest.TestCase):
    def test_skewed_nodes_share_one_fetch_agree_on_its_age_and_purge_it(self):
        library = next(Path("/usr/lib").glob("**/faketime/libfaketimeMT.so.1"))
        with Lab(pin=False) as lab:
            origin, redis, nodes = lab.slow_origin(), lab.redis(), []
            for skew in ["+300s", "-300s", "+0s"]:
                shifted = {"LD_PRELOAD": str(library), "FAKETIME": skew, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
                with patch.dict(os.environ, shifted):
                    nodes.append(lab.levee(origin, redis))

            def get(node, key):
                with OPENER.open(f"http://127.0.0.1:{node.port}/0/200/200/{key}") as response:
                    return response.read(), int(response.headers["age"])

            for key, first in enumerate(nodes):
                for _ in range(2):
                    body, _ = get(first, key)
                    for node in nodes:
                        shared, age = get(node, key)
                        self.assertEqual(shared, body)
                        self.assertLess(age, 100)
                    self.assertEqual(len(calls(origin)), 1)
                    purged = nodes[key - 1].admin("POST", "/v1/purge", {"prefixes": ["/0"]})
                    self.assertEqual(purged, {"nodes": 3, "acknowledged": 3})
