"""The Prometheus rules and the Grafana dashboard in config/, checked with promtool."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from harness import ROOT
from manual import first_column, sections

RULES = ROOT / "config" / "prometheus-rules.yaml"
DASHBOARD = ROOT / "config" / "grafana-dashboard.json"

# For each alert: a series, its values each minute on a node that is well, and on one that is not.
CASES = {
    "Down": ('up{job="nodectl",', "1x39 0", "1x30 0x9"),
    "NotReady": ("nodectl_ready{", "1x37 0x2", "1x30 0x9"),
    "Degraded": ("nodectl_degraded{", "0x30 1x9", "1x40"),
    "ServiceFailed": ('nodectl_service_state{state="failed",', "0x40", "0x39 1"),
    "CrashLoop": ("nodectl_service_restarts_total{", "50x35 51x4", "0+1x40"),
    "OutOfMemory": ('nodectl_service_exits_total{cause="out_of_memory",', "1x40", "0x39 1"),
    "RayComponentDown": ('nodectl_ray_component_up{component="gcs",', "1x39 0", "1x30 0x9"),
    "RayHeadMemoryGrowing": (
        'nodectl_ray_component_memory_bytes{component="gcs",',
        "2000000000+1000000x40",
        "2000000000+20000000x40",
    ),
    "RayWorkersDying": ("nodectl_ray_worker_deaths_total{", "50x35 51x4", "0+1x40"),
    "Orphans": ("nodectl_service_orphans{", "0x30 1x9", "2x40"),
    "DiskFull": ("nodectl_disk_full{", "0x40", "0x30 1x9"),
    "DiskFilling": ("nodectl_disk_free_bytes{", "1000-1x40", "1000-20x40"),
    "OutputDropped": ("nodectl_service_dropped_bytes_total{", "9x40", "0x39 9"),
    "AlertsLost": ('nodectl_alerts_total{outcome="failed",', "1x40", "0x39 1"),
}


def promtool(*words):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    done = subprocess.run(["promtool", *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_rule_fires_for_a_node_in_trouble_and_for_no_other(tmp_path):
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [f"Nodectl{name}" for name in CASES]
    series = {'nodectl_preempted{instance="leaving"}': "1x40"}
    for name in ("NotReady", "RayComponentDown"):
        series[f'{CASES[name][0]}instance="leaving"}}'] = "0x40"
    for start, well, ill in [*CASES.values(), ("nodectl_disk_used_ratio{", "0.7x40", "0.7x40")]:
        series |= {f'{start}instance="well"}}': well, f'{start}instance="ill"}}': ill}
    firing = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [
            {"labels": f'{{alertname="Nodectl{name}",instance="ill"}}', "value": 1}
            for name in CASES
        ],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("check", "rules", "--lint-fatal", RULES)
    promtool("test", "rules", tmp_path / "test.yaml")


def test_the_queries_of_the_dashboard_parse(tmp_path):
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]]
    rules = [{"record": f"panel{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")


@pytest.mark.parametrize("path", [RULES, DASHBOARD], ids=lambda path: path.name)
def test_only_metrics_that_exist_are_used(path):
    used = set(re.findall(r"nodectl_(\w+)", path.read_text()))
    assert used
    assert used <= first_column(sections("api.md")["Metrics"])
