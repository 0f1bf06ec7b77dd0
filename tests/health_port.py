"""A client for the health port of a process that a test has started."""

import socket
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.project import wait_until_sync


def find_free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


class HealthPort:
    def __init__(self, host="127.0.0.1", port=None):
        self.host, self.port = host, port or find_free_port(host)
        self.options = ("--health-port", self.port)

    def get_response(self, path):
        """Return None while nothing listens."""
        with suppress(httpx.TransportError):
            return httpx.get(
                f"http://{self.host}:{self.port}{path}", trust_env=False, timeout=30, verify=False
            )
        return None

    def wait_for_status(self, path, status_code, text=""):
        def find_response():
            response = self.get_response(path)
            return response and response.status_code == status_code and text in response.text

        wait_until_sync(find_response)

    def read_samples(self):
        families = text_string_to_metric_families(self.get_response("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def read_metric(self, name, **labels):
        """The sum of the samples that have `labels`, or None if there is none."""
        values = [
            sample.value
            for sample in self.read_samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None
