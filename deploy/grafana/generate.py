"""Writes the dashboards. With --check, fails if the files differ from what it would write."""

import json
import sys
from pathlib import Path

NODE = 'instance=~"$instance"'
ROUTE = f'{NODE},route=~"$route"'
REDIS = 'instance=~"$redis"'
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
FETCHED = 'outcome=~"miss|revalidated|uncached"'
SERVED = 'outcome=~"hit|stale|collapsed|stale_on_error"'

# A title, a unit, and each query with its legend.
Panel = tuple[str, str, dict[str, str]]


def total(series: str, by: str = "", how: str = "sum") -> str:
    return f"{how} by ({by}) ({series})" if by else f"{how}({series})"


def rate(metric: str, labels: str, by: str = "") -> str:
    return total(f"rate({metric}{{{labels}}}[$__rate_interval])", by)


def gauge(metric: str, labels: str, by: str = "", how: str = "sum") -> str:
    return total(f"{metric}{{{labels}}}", by, how)


def quantile(share: float, metric: str, labels: str, by: str = "") -> str:
    return f"histogram_quantile({share}, {rate(f'{metric}_bucket', labels, f'le, {by}' if by else 'le')})"


def requests(labels: str = "", by: str = "") -> str:
    return rate("levee_requests_total", f"{ROUTE},{labels}" if labels else ROUTE, by)


def hit_ratio(by: str = "") -> str:
    writes = rate("levee_uncached_total", f'{ROUTE},reason="method"', by)
    return f"{requests(SERVED, by)} / ({requests(SERVED, by)} + {requests(FETCHED, by)} - {writes})"


FAILED_CALLS = rate("levee_origin_calls_total", f'{NODE},result=~"failure|timeout|unreachable"')

# Each with the value from which it turns red.
SIGNS: list[tuple[Panel, float]] = [
    (("Stampede: waiters", "short", {gauge("levee_waiters", ROUTE): ""}), 100),
    (
        (
            "Penetration: not found",
            "percentunit",
            {f"{rate('levee_not_found_total', ROUTE)} / {requests()}": ""},
        ),
        0.25,
    ),
    (("Avalanche: miss ratio", "percentunit", {f"1 - {hit_ratio()}": ""}), 0.3),
    (
        (
            "Redis: nodes cut off",
            "short",
            {total(f"levee_redis_configured{{{NODE}}} - levee_redis_up{{{NODE}}}"): ""},
        ),
        1,
    ),
    (("Origin: failed calls", "reqps", {FAILED_CALLS: ""}), 1),
    (("Origin: open breakers", "short", {total(f"levee_breaker_state{{{ROUTE}}} > bool 0"): ""}), 1),
]

OVERVIEW: list[Panel] = [
    ("Requests by outcome", "reqps", {requests(by="outcome"): "{{outcome}}"}),
    ("Hit ratio", "percentunit", {hit_ratio("route"): "{{route}}"}),
    (
        "Time to the response head, p99",
        "s",
        {quantile(0.99, "levee_request_duration_seconds", ROUTE, "tier"): "{{tier}}"},
    ),
    ("Why responses were not stored", "reqps", {rate("levee_uncached_total", ROUTE, "reason"): "{{reason}}"}),
    (
        "Connections",
        "short",
        {gauge("levee_connections", f'{NODE},listener="proxy"', "instance"): "{{instance}}"},
    ),
    ("Nodes", "short", {gauge("levee_fleet_nodes", NODE, "state", "max"): "{{state}}"}),
    ("Processor", "percentunit", {rate("levee_process_cpu_seconds", NODE, "instance"): "{{instance}}"}),
    (
        "Resident memory",
        "bytes",
        {gauge("levee_process_resident_memory_bytes", NODE, "instance"): "{{instance}}"},
    ),
    ("Versions", "short", {gauge("levee_build_info", NODE, "version"): "{{version}}"}),
]

ORIGINS: list[Panel] = [
    (
        "Calls by result",
        "reqps",
        {rate("levee_origin_calls_total", NODE, "origin, result"): "{{origin}} {{result}}"},
    ),
    (
        "Origin time, p99",
        "s",
        {quantile(0.99, "levee_origin_duration_seconds", NODE, "origin"): "{{origin}}"},
    ),
    (
        "In flight and queued",
        "short",
        {
            gauge("levee_origin_in_flight", NODE, "origin"): "{{origin}} in flight",
            gauge("levee_origin_queued", NODE, "origin"): "{{origin}} queued",
        },
    ),
    ("Fetches saved by waiting", "reqps", {requests('outcome="collapsed"', "route"): "{{route}}"}),
    ("Background refreshes", "reqps", {rate("levee_refreshes_total", ROUTE, "cause"): "{{cause}}"}),
    (
        "Hot keys and pins",
        "short",
        {gauge("levee_hot_keys", NODE, how="max"): "hot", gauge("levee_pins", NODE, how="max"): "pinned"},
    ),
    ("Refusals", "reqps", {rate("levee_refusals_total", ROUTE, "limit"): "{{limit}}"}),
    (
        "Breakers (1 half open, 2 open)",
        "short",
        {gauge("levee_breaker_state", ROUTE, "route", "max"): "{{route}}"},
    ),
    ("Members up", "short", {gauge("levee_origin_members_up", NODE, "origin", "min"): "{{origin}}"}),
    ("Guard verdicts", "reqps", {rate("levee_guard_verdicts_total", ROUTE, "verdict"): "{{verdict}}"}),
    (
        "Guard false-positive rate",
        "percentunit",
        {gauge("levee_guard_false_positive_rate", ROUTE, "route", "max"): "{{route}}"},
    ),
    ("Quota left", "short", {gauge("levee_origin_quota_remaining", NODE, "origin", "min"): "{{origin}}"}),
]

TIERS: list[Panel] = [
    ("Requests by tier", "reqps", {requests(by="tier"): "{{tier}}"}),
    ("L1 fill", "percentunit", {f"levee_l1_bytes{{{NODE}}} / levee_l1_max_bytes{{{NODE}}}": "{{instance}}"}),
    ("L1 evictions", "ops", {rate("levee_l1_evictions_total", NODE, "instance"): "{{instance}}"}),
    (
        "Redis time, p99",
        "s",
        {quantile(0.99, "levee_redis_duration_seconds", NODE, "instance"): "{{instance}}"},
    ),
    ("Redis errors", "ops", {rate("levee_redis_errors_total", NODE, "kind"): "{{kind}}"}),
    ("Purges", "ops", {rate("levee_purges_total", NODE, "result"): "{{result}}"}),
    ("Purge time, p99", "s", {quantile(0.99, "levee_purge_duration_seconds", NODE): "p99"}),
    ("Purge lag", "s", {gauge("levee_purge_lag_seconds", NODE, "instance"): "{{instance}}"}),
    (
        "Redis memory",
        "bytes",
        {
            gauge("redis_memory_used_bytes", REDIS, "instance"): "{{instance}}",
            gauge("redis_memory_max_bytes", REDIS, how="max"): "limit",
        },
    ),
    ("Redis connections", "short", {gauge("redis_connected_clients", REDIS, "instance"): "{{instance}}"}),
    ("Redis commands", "ops", {rate("redis_commands_processed_total", REDIS, "instance"): "{{instance}}"}),
    ("Redis evictions", "ops", {rate("redis_evicted_keys_total", REDIS, "instance"): "{{instance}}"}),
]


def panel(
    content: Panel, kind: str, place: tuple[int, int, int, int], red_from: float | None = None
) -> dict[str, object]:
    title, unit, queries = content
    defaults: dict[str, object] = {"unit": unit, "min": 0}
    if red_from is not None:
        steps = [{"color": "green", "value": None}, {"color": "red", "value": red_from}]
        defaults["thresholds"] = {"mode": "absolute", "steps": steps}
    return {
        "title": title,
        "type": kind,
        "datasource": SOURCE,
        "gridPos": dict(zip("xywh", place, strict=True)),
        "fieldConfig": {"defaults": defaults},
        "targets": [
            {"refId": "AB"[at], "expr": query, "legendFormat": legend}
            for at, (query, legend) in enumerate(queries.items())
        ],
    }


def variable(name: str, metric: str, label: str) -> dict[str, object]:
    choices = {
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    return {
        "name": name,
        "type": "query",
        "datasource": SOURCE,
        "query": f"label_values({metric}, {label})",
        "refresh": 2,
        **choices,
    }


def dashboard(name: str, title: str, charts: list[Panel]) -> str:
    signs = [
        panel(sign, "stat", (4 * at, 0, 4, 4), red)
        for at, (sign, red) in enumerate(SIGNS)
        if name == "overview"
    ]
    top = 4 if signs else 0
    panels = signs + [
        panel(chart, "timeseries", (8 * (at % 3), top + 8 * (at // 3), 8, 8))
        for at, chart in enumerate(charts)
    ]
    variables = [
        {"name": "datasource", "type": "datasource", "query": "prometheus"},
        variable("instance", "levee_build_info", "instance"),
        variable("route", "levee_requests_total", "route"),
        *([variable("redis", "redis_up", "instance")] if name == "tiers" else []),
    ]
    settings = {
        "uid": f"levee-{name}",
        "title": f"Levee: {title}",
        "tags": ["levee"],
        "schemaVersion": 39,
        "refresh": "10s",
        "time": {"from": "now-30m", "to": "now"},
        "links": [{"type": "dashboards", "tags": ["levee"], "includeVars": True, "keepTime": True}],
        "templating": {"list": variables},
    }
    # A panel on each line keeps the files short and their changes readable.
    lines = ",\n".join(f"  {json.dumps({'id': number, **one})}" for number, one in enumerate(panels, 1))
    return f'{json.dumps(settings)[:-1]},\n "panels": [\n{lines}\n]}}\n'


def main() -> None:
    for name, title, charts in [
        ("overview", "overview", OVERVIEW),
        ("origins", "origin protection", ORIGINS),
        ("tiers", "tiers and Redis", TIERS),
    ]:
        path, text = Path(__file__).parent / f"dashboards/{name}.json", dashboard(name, title, charts)
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date; run {__file__}")


if __name__ == "__main__":
    main()
