import os
import subprocess
import sys

import pytest

PROGRAM = """
from gateline import telemetry
from opentelemetry import trace

telemetry.configure("worker")
print(trace.get_tracer_provider().resource.attributes["service.name"])
"""


@pytest.mark.parametrize(("attributes", "expected"), [("a=b", "worker"), ("a=b, service.name=shop", "shop")])
def test_service_name_in_the_resource_attributes_is_kept(attributes, expected):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    environment |= {"OTEL_TRACES_EXPORTER": "console", "OTEL_RESOURCE_ATTRIBUTES": attributes}
    assert (
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True).strip()
        == expected
    )
