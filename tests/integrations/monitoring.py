"""The real Prometheus programs, on loopback."""

import contextlib
import json
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest
from harness import until
from jobs import free_port

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.skip(f"needs {names[0]}: install Debian's prometheus and prometheus-node-exporter")


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


class Prometheus:
    """It scrapes a node_exporter that reads `folder` and nothing else. The sandbox ends both."""

    def __init__(self, sandbox, rules):
        self.folder = sandbox.folder / "textfiles"
        self.folder.mkdir()
        exporter = f"127.0.0.1:{free_port()}"
        only_files = ["--collector.disable-defaults", "--collector.textfile", "--collector.textfile.directory"]
        command = [program("prometheus-node-exporter", "node_exporter"), *only_files, self.folder]
        sandbox.spawn([*command, "--web.listen-address", exporter], "exporter")
        until(lambda: _get(f"{exporter}/metrics"), "node_exporter")

        self._address = f"127.0.0.1:{free_port()}"
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [exporter]}]}],
        }
        (sandbox.folder / "config.yml").write_text(json.dumps(config))
        options = ["--config.file=config.yml", "--storage.tsdb.path=tsdb", "--scrape.discovery-reload-interval=100ms"]
        sandbox.spawn([program("prometheus"), *options, "--web.listen-address", self._address], "prometheus")
        until(lambda: _get(f"{self._address}/-/ready"), "Prometheus")

    def ask(self, path, **parameters):
        answer = _get(f"{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert answer, f"Prometheus refused {parameters}"
        return json.loads(answer)["data"]

    def query(self, expression):
        """Each series' labels, with its `value`."""
        return [
            {**each["metric"], "value": float(each["value"][1])}
            for each in self.ask("query", query=expression)["result"]
        ]


def _get(place):
    with contextlib.suppress(OSError), _DIRECT.open(f"http://{place}", timeout=60) as answer:
        return answer.read()
    return None
