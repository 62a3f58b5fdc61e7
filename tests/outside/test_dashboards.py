"""A real Prometheus scrapes a loaded fleet, and every query on Levee's metrics has an answer."""

import json
import re
import time
import unittest
from urllib.parse import urlencode

from servers import ROOT, Lab, fetch, free_port

VARIABLES = {"$instance": ".*", "$route": ".*", "$__rate_interval": "1m"}


class Dashboards(unittest.TestCase):
    def test_every_query_returns_data(self):
        dashboards = [json.loads(path.read_text()) for path in (ROOT / "deploy/grafana/dashboards").iterdir()]
        queries = [
            target["expr"] for one in dashboards for panel in one["panels"] for target in panel["targets"]
        ]
        unanswered = {query for query in queries if "levee_" in query}
        self.assertGreater(len(unanswered), 30)

        with Lab(pin=False) as lab:
            origin, redis, port = lab.quick_origin(), lab.redis(), free_port()
            settings = {"limits": 'quota = { limit = 1000000, per = "1d" }', "route": "ttl = 60\nguard = {}"}
            nodes = [lab.levee(origin, redis, **settings) for _ in range(2)]
            scrape = {
                "job_name": "levee",
                "static_configs": [{"targets": [f"127.0.0.1:{n.second_port}" for n in nodes]}],
            }
            config = lab.write(
                "prometheus.yml",
                json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}),
            )
            command = [
                "prometheus",
                f"--config.file={config}",
                "--storage.tsdb.path=data",
                f"--web.listen-address=127.0.0.1:{port}",
            ]
            lab.start("Prometheus", command, None, port)

            def has_data(query):
                for name, value in VARIABLES.items():
                    query = query.replace(name, value)
                status, body = fetch(port, "/api/v1/query?" + urlencode({"query": query}))
                return status == 200 and any(
                    s["value"][1] != "NaN" for s in json.loads(body)["data"]["result"]
                )

            for turn in range(120):
                for node in nodes:
                    for path in [f"/fresh/100/{turn}", "/fresh/100/hot", "/private/100/a", "/missing"]:
                        fetch(node.port, path)
                nodes[0].admin("POST", "/v1/purge", {"tags": ["unused"]})
                if not (unanswered := {query for query in unanswered if not has_data(query)}):
                    break
                time.sleep(0.5)
            self.assertEqual(unanswered, set())

            for metric in set(
                re.findall(r"levee_\w+(?![\w:])", (ROOT / "deploy/prometheus/alerts.yml").read_text())
            ):
                self.assertTrue(has_data(metric), metric)
