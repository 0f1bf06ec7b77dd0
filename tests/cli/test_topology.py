import json
from pathlib import Path

from gateline.stream.topology import load_topology
from tests.project import Project

ROOT = Path(__file__).parents[2]


def test_the_diagram_in_the_docs_is_the_one_that_the_command_draws():
    diagram = Project(ROOT).run_command("topology", "--mermaid").stdout
    assert f"```mermaid\n{diagram}```" in (ROOT / "docs/concepts.md").read_text()


def test_the_text_and_the_diagram_show_every_process_that_has_a_credential():
    text, diagram = (
        Project(ROOT).run_command("topology", *options).stdout for options in ([], ["--mermaid"])
    )
    for name in load_topology().get_stage_principals([]):
        assert f"▶ {name} " in text
        assert f" {name}\n" in diagram


def test_the_text_shows_every_stage_under_its_input_topic():
    stages = json.loads(Project(ROOT).run_command("topology", "--json").stdout)["stages"]
    text = Project(ROOT).run_command("topology").stdout.replace("└", "├")
    assert list(stages)[:2] == ["grant", "tenant"]
    for name, stage in stages.items():
        assert f"({stage['toolset_input'] or stage['input']})\n├▶ {name} " in text
