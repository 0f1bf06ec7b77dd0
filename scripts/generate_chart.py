"""Writes the Helm chart's list of stages and roles from the topology: `python -m scripts.generate_chart`."""

from pathlib import Path

from gateline.core.control import TENANT_ROLES
from gateline.stream.topology import load_topology

GENERATED_FILE = Path(__file__).parents[1] / "topology/helm/topology.yaml"


def render_topology() -> str:
    lines = ["# Generated from topology/pipeline.toml by `python -m scripts.generate_chart`."]
    for key, names in (("stages", load_topology().get_stage_principals([])), ("roles", TENANT_ROLES)):
        lines += [f"{key}:", *(f"  - {name}" for name in names)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    GENERATED_FILE.write_text(render_topology(), "utf-8")
