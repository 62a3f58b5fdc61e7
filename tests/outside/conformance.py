"""Runs the http-cache-tests suite against default settings.

It fails unless the tests that fail are exactly those that docs/conformance.md explains.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from load import table
from servers import ROOT, Lab, free_port

VERSION = "0.4.5"
FOLDER = ROOT / "target/conformance"
SUITE = FOLDER / "node_modules/http-cache-tests"


def install() -> None:
    if not SUITE.exists():
        options = ["--silent", "--ignore-scripts", "--prefix", str(FOLDER)]
        subprocess.run(["npm", "install", *options, f"http-cache-tests@{VERSION}"], check=True)
    # It has no setting for its address, and would listen on every interface.
    server = SUITE / "server/server.mjs"
    server.write_text(server.read_text().replace("server.listen(port)", "server.listen(port, '127.0.0.1')"))


def node(arguments: list[str], settings: dict[str, str]) -> Any:
    command = ["node", "--no-warnings", *arguments]
    return json.loads(
        subprocess.run(
            command, cwd=SUITE, env=os.environ | settings, stdout=subprocess.PIPE, check=True
        ).stdout
    )


def run_suite() -> dict[str, Any]:
    with Lab(pin=False) as lab:
        port = free_port()
        settings = ["npm_config_protocol=http", f"npm_config_port={port}", "npm_config_pidfile=suite.pid"]
        origin = lab.start(
            "the suite's server", ["env", *settings, "node", str(SUITE / "server/server.mjs")], None, port
        )
        base = f"http://127.0.0.1:{lab.levee(origin, None).port}"
        results: dict[str, Any] = node(
            ["cli.mjs"], {"npm_config_base": base, "npm_config_id": "", "npm_package_config_id": ""}
        )
        return results


def main() -> int:
    install()
    # This list leaves out the Surrogate-Control group.
    groups = node(["-e", "import('./tests/index.mjs').then(m => console.log(JSON.stringify(m.default)))"], {})
    tests = {test["id"]: test for group in groups for test in group["tests"] if not test.get("browser_only")}
    results = run_suite()

    def passes(name: str) -> bool:
        return results.get(name) is True and all(map(passes, tests[name].get("depends_on", [])))

    failed: list[str] = []
    totals: list[list[object]] = []
    for kind in ["required", "optimal"]:
        of_kind = [name for name, test in tests.items() if test.get("kind", "required") == kind]
        failing = [name for name in of_kind if not passes(name)]
        outside = sum(not name.startswith("age-parse") for name in failing)
        totals.append([kind, len(of_kind), len(of_kind) - len(failing), outside])
        failed += failing
    reasons = [
        [
            name,
            tests[name].get("kind", "required"),
            "a test it needs failed" if results[name] is True else results[name][1],
        ]
        for name in failed
    ]
    table("Failing", ["Test", "Kind", "Result"], reasons)
    table(f"http-cache-tests {VERSION}", ["Kind", "Tests", "Passed", "Failed outside age-parse"], totals)

    explained = set(re.findall(r"`([^`]+)`", Path(ROOT / "docs/conformance.md").read_text())) & set(tests)
    for name in sorted(explained ^ set(failed)):
        print(
            f"{name}: {'passes now; remove it from' if name in explained else 'fails; explain it in'} docs/conformance.md"
        )
    return int(explained != set(failed))


if __name__ == "__main__":
    sys.exit(main())
