"""Runs Helm on the chart, always with an explicit kubeconfig."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.programs import find_or_install

ROOT = Path(__file__).parents[2]
CHART = ROOT / "topology/helm"
EXAMPLE_VALUES = ROOT / "examples/kubernetes/values.yaml"
NAMESPACE = "agents"


def run_helm(*arguments, values=None, kubeconfig=os.devnull, check=True):
    """`values` override the example's."""
    value_options = [] if values is None else ["--values", EXAMPLE_VALUES, "--values", "-"]
    completed = subprocess.run(
        [
            find_or_install("helm"),
            "--kubeconfig",
            kubeconfig,
            "--namespace",
            NAMESPACE,
            *arguments,
            *value_options,
        ],
        input=json.dumps(values),
        env={"HOME": "/nonexistent"},
        capture_output=True,
        text=True,
    )
    assert not (check and completed.returncode), completed.stdout + completed.stderr
    return completed


def render_chart(**values):
    """Return the manifests by kind and name."""
    output = run_helm("template", "gateline", CHART, values=values).stdout
    manifests = [*filter(None, yaml.load_all(output, yaml.CSafeLoader))]
    by_key = {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}
    assert len(by_key) == len(manifests)
    return by_key
