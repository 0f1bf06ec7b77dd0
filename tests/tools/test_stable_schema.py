"""A tool's schemas and digest do not depend on the process's hash seed."""

import json
import os
import subprocess
import sys

from gateline.tools import tool

PROGRAM = """
import asyncio, dataclasses, enum, json
from typing import NamedTuple
from pydantic import BaseModel, Field, RootModel
from gateline.tools import Call, RegistryToolset, ToolRegistry, tool

TAGS = set("abcdefgh")
Color = enum.Enum("Color", {tag: tag for tag in sorted(TAGS)})

class Options(BaseModel, frozen=True, extra="allow"):
    tags: set[str] | None = Field(alias="tagNames")

@dataclasses.dataclass(frozen=True, slots=True)
class Filter:
    tags: frozenset[str]

class Group(NamedTuple):
    tags: set[str]

class Report(BaseModel):
    groups: dict[str, set[str]] = {"all": TAGS}
    generated: dict[str, set[str]] = Field(default_factory=lambda: {"all": {"a", "b", "c", "d", "e"}})

@tool(capability="c", side_effect="READ")
def search_items(
    report: Report,
    mapping: dict[str, list[set[str]]] = {"all": [TAGS]},
    options: Options = Options(tagNames=TAGS, other=TAGS),
    root: RootModel[set[str]] = RootModel[set[str]](TAGS),
    filter: Filter = Filter(frozenset(TAGS)),
    group: Group = Group(TAGS),
    colors: set[Color] = set(Color),
    singletons: set[frozenset[str]] = {frozenset(tag) for tag in TAGS},
) -> Report:
    assert type(mapping["all"][0]) is type(options.tags) is set
    return report

toolset = RegistryToolset(ToolRegistry([search_items]))
asyncio.run(toolset.run("search_items", {"report": {}}, Call("acme", "bot")))
(spec,) = asyncio.run(toolset.load_catalog()).tools
print(json.dumps(spec.to_json() | {"digests": [spec.digest, spec.literal_digest]}))
"""


def build_spec_in_subprocess(hash_seed):
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    command = [sys.executable, "-W", "error::UserWarning", "-c", PROGRAM]
    return json.loads(subprocess.check_output(command, env=environment))


def test_sets_in_defaults_give_the_same_spec_under_different_hash_seeds():
    first_spec, second_spec = map(build_spec_in_subprocess, (1, 2))
    assert first_spec == second_spec
    assert first_spec["input_schema"]["properties"]["mapping"]["default"] == {"all": [list("abcdefgh")]}


def test_defaults_that_were_already_deterministic_keep_their_order():
    @tool(capability="c", side_effect="READ")
    def list_items(sizes: frozenset[int] = frozenset({8, 1}), groups: tuple[set[int]] = ({8, 1},)): ...

    properties = list_items.input_schema["properties"]
    assert (properties["sizes"]["default"], properties["groups"]["default"]) == ([1, 8], [list({8, 1})])
