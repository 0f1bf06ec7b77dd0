"""`gateline topology`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.options import JsonOption
from gateline.cli.output import print_json, print_text
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.stream.topology import StageSpec, Topology

app = typer.Typer()


@app.command("topology")
def draw_topology(
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Draw the stages and the topics between them. Needs no broker."""
    from gateline.stream.topology import load_topology

    stage_graph = load_topology()
    if mermaid and as_json:
        raise ConfigError("--mermaid cannot be combined with --json")
    if as_json:
        print_json(asdict(stage_graph))
    else:
        print_text("\n".join(_render_mermaid(stage_graph) if mermaid else _render_text(stage_graph)))


def _iter_stage_chains(stage_graph: Topology) -> Iterator[list[tuple[str, StageSpec]]]:
    """Yield each sequence of stages that pass calls on, each stage with the topic that brings them."""
    chain: list[tuple[str, StageSpec]] = []
    for stage in stage_graph.stages.values():
        if chain and chain[-1][1].next != stage.name and stage.toolset_input not in chain[-1][1].writes:
            yield chain
            chain = []
        chain.append((stage.toolset_input or stage.input, stage))
    yield chain


def _render_text(stage_graph: Topology) -> Iterator[str]:
    import textwrap

    for index, chain in enumerate(_iter_stage_chains(stage_graph)):
        if index:
            yield ""
        for topic, stage in chain:
            is_last = stage is chain[-1][1]
            connector = " " if is_last else "│"
            yield f"{'┌' if stage is chain[0][1] else '│'} ({topic})"
            description_lines = textwrap.wrap(stage.decides, 64)
            for label, names in (("sends to", stage.sends_to), ("writes", stage.writes)):
                description_lines += textwrap.wrap(f"{label}: {', '.join(names)}", 64) if names else []
            yield f"{'└' if is_last else '├'}▶ {stage.name:<12} {description_lines[0]}"
            yield from (
                f"{connector}{'':<15}{description_line}" for description_line in description_lines[1:]
            )
    views = stage_graph.views
    yield f"\n┌ ({views.input})"
    yield f"└▶ {'views':<12} {views.decides.removeprefix('nothing: it ')}"
    yield f"{'':<16}writes: {views.output}"
    yield f"\n┌ ({', '.join(_list_indexed_topics(stage_graph))})"
    yield f"└▶ {'indexer':<12} maps ids to offsets, which speeds up lookups"
    yield f"{'':<16}writes: {', '.join(stage_graph.indexer.writes)}"


def _list_indexed_topics(stage_graph: Topology) -> list[str]:
    indexer = stage_graph.indexer
    return [topic for topic in indexer.reads if "{tenant}" in topic and topic not in indexer.writes]


def _render_mermaid(stage_graph: Topology) -> Iterator[str]:
    """Yield a Mermaid flowchart.

    Solid arrows are the call path, labeled by topic. Dotted arrows are each stage's `sends_to` targets.
    """
    yield "flowchart TB"
    for chain in _iter_stage_chains(stage_graph):
        first_topic = chain[0][0]
        source = f'{first_topic}_topic[("{first_topic}")]'
        for topic, stage in chain:
            label = "" if topic == first_topic else f"|{_quote_topic(topic)}|"
            yield f"    {source} -->{label} {stage.name}"
            source = stage.name
    yield f"    {stage_graph.views.input}_topic --> views"
    yield f'    indexed_topics[("{"<br>".join(_list_indexed_topics(stage_graph))}")] --> indexer'
    for stage in stage_graph.stages.values():
        if stage.sends_to:
            yield f"    {stage.name} -.-> {' & '.join(stage.sends_to)}"


def _quote_topic(topic: str) -> str:
    return f'"{topic}"'
