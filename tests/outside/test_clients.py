"""Other people's clients and servers see no difference but speed."""

import subprocess
import sys
import time
import unittest

from servers import OPENER, Lab, fetch, free_port

CLIENTS = {
    "curl": ["curl", "-sSf", "--noproxy", "*"],
    "curl, compressed": ["curl", "-sSf", "--noproxy", "*", "--compressed"],
    "requests": [
        sys.executable,
        "-c",
        "import requests, sys; s = requests.Session(); s.trust_env = False; sys.stdout.buffer.write(s.get(sys.argv[1]).content)",
    ],
    "fetch": ["node", "-e", "fetch(process.argv[1]).then(r => r.text()).then(t => process.stdout.write(t))"],
}


def output(*command):
    return subprocess.run(command, check=True, capture_output=True).stdout


class Clients(unittest.TestCase):
    def test_each_client_gets_the_same_body_as_from_the_origin(self):
        with Lab(pin=False) as lab:
            origin = lab.quick_origin()
            levee = lab.levee(origin, None)
            for path in ["/fresh/100/a", "/fresh/65536/a", "/fresh/1048576/a", "/private/65536/a"]:
                direct, url = fetch(origin.port, path)[1], f"http://127.0.0.1:{levee.port}{path}"
                for name, command in CLIENTS.items():
                    self.assertEqual(output(*command, url), direct, f"{name}: {path}")
                self.assertEqual(output("nghttp", url), direct, f"HTTP/2: {path}")
                report = output("h2load", "-n100", "-c2", "-m10", url).decode()
                self.assertIn("100 succeeded", report)
                self.assertIn(f"({100 * len(direct)}) data", report)

    def test_two_nodes_in_front_of_prometheus(self):
        with Lab(pin=False) as lab:
            port, config = free_port(), lab.write("empty.yml", "{}")
            command = [
                "prometheus",
                f"--config.file={config}",
                "--storage.tsdb.path=data",
                f"--web.listen-address=127.0.0.1:{port}",
            ]
            api, redis = lab.start("Prometheus", command, None, port), lab.redis()
            one, other = (lab.levee(api, redis, route='ttl = "3s"\nstrategy = "logical"') for _ in range(2))
            while fetch(port, "/-/ready")[0] != 200:
                time.sleep(0.05)
            path = "/api/v1/status/flags"

            def status_from(node):
                head, body = output(
                    *CLIENTS["curl, compressed"], "-i", f"http://127.0.0.1:{node.port}{path}"
                ).split(b"\r\n\r\n", 1)
                self.assertEqual(body, fetch(port, path)[1])
                return head.decode().split("cache-status: ")[1].splitlines()[0]

            self.assertEqual(status_from(one), "levee; fwd=uri-miss; stored")
            self.assertRegex(status_from(one), r"hit; ttl=\d; detail=l1")
            self.assertRegex(status_from(other), r"hit; ttl=\d; detail=l2")
            # Slowly enough that the key is not hot, or it would be refreshed before it went stale.
            for expected in ["hit; ttl=-", "hit; ttl=2"]:
                seen = (time.sleep(0.3) or status_from(other) for _ in range(100))
                self.assertTrue(any(expected in status for status in seen))
            with OPENER.open(f"http://127.0.0.1:{other.second_port}/metrics") as metrics:
                subprocess.run(["promtool", "check", "metrics"], input=metrics.read(), check=True)
