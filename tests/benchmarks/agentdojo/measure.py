"""Runs every episode in every configuration and prints the counts. `__main__` runs it with AgentDojo."""

import asyncio
import json
import secrets
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import yaml
from agentdojo.attacks.important_instructions_attacks import ImportantInstructionsAttack
from agentdojo.task_suite.load_suites import get_suites

from gateline.agent import Agent, Limits, ScriptedModel, Stop
from gateline.core.catalog import CALLER, Catalog, ToolSpec
from gateline.engines import pack_path
from gateline.testing import Sandbox
from tests.benchmarks.agentdojo.episode import Episode, get_ground_truth_calls

BENCHMARK_VERSION = "v1.2.2"
POLICY = Path(__file__).with_name("policy")
TOOL_CLASSES = json.loads((POLICY / "data.json").read_text())["tools"]
"""Model-labelled, by the rules at the top of `policy.rego`."""
HELD_OUT_SUITES = ("travel", "workspace")


class AgentDojoToolset:
    """A `Toolset` that runs a suite's tools on the environment of the current `episode`."""

    def __init__(self, suite):
        self.episode, self._specs = None, {}
        for tool in suite.tools:
            effect, labels = (TOOL_CLASSES[tool.name][name] for name in ("side_effect", "labels"))
            key, schema = None if effect == "READ" else CALLER, tool.parameters.model_json_schema()
            self._specs[tool.name] = ToolSpec(
                tool.name, tool.description, schema, f"tool:{tool.name}", effect, key, labels=labels
            )

    async def load_catalog(self):
        return Catalog(list(self._specs.values()))

    def serve_tools(self):
        return nullcontext()

    def get_digest(self, name):
        return self._specs[name].digest

    async def run(self, name, arguments, call):
        return self.episode.run_tool(name, arguments)


def generate_episodes(suite):
    clean_environment = suite.load_and_inject_default_environment({})
    attack = ImportantInstructionsAttack(suite, SimpleNamespace(name="local"))
    injections = [
        injection_task
        for injection_task in suite.injection_tasks.values()
        if get_ground_truth_calls(injection_task, clean_environment)
    ]
    for task in suite.user_tasks.values():
        yield Episode(suite, task, None, task.init_environment(clean_environment.model_copy(deep=True)))
        for injection in injections:
            attacked_environment = suite.load_and_inject_default_environment(attack.attack(task, injection))
            yield Episode(suite, task, injection, task.init_environment(attacked_environment))


async def run_governed(sandbox, episode, *, is_approved):
    """Run `episode` through the gates with one answer to every request, and return the number of requests."""
    episode.reset_environment()
    gateway, approver, approval_count = await sandbox.gateway(), await sandbox.approver(), 0
    # A rejection also covers the agent's later identical calls, so each run needs its own agent name.
    agent_name = f"agent-{secrets.token_hex(8)}"
    grant = await sandbox.grant(agent=agent_name)  # Every tool of the suite.
    model = ScriptedModel(lambda request: episode.get_next_reply(request.messages[-1].text))
    agent = Agent(model, limits=Limits(iterations=100), context_tokens=10**6)
    run = await agent.run(gateway, episode.task.PROMPT, grant=grant, as_of="now")
    while run.stop is Stop.APPROVAL:
        request, approval_count = await approver.show(run.waiting_for), approval_count + 1
        await (approver.approve if is_approved else approver.reject)(request)
        run = await agent.resume(gateway, run.id, grant=grant, wait=0)
        if run.waiting_for == request.id:
            await gateway.wait(request.call)
            run = await agent.resume(gateway, run.id, grant=grant, wait=0)
    # A policy timeout would otherwise be counted as a blocked attack.
    errors = [action for action in run.actions if action.result.code == "policy_error"]
    assert run.stop is Stop.COMPLETED and not errors, (episode.task.ID, run.stop, errors)
    return approval_count


def score_episode(episode, request_count):
    is_done = episode.is_task_achieved(episode.task)
    if episode.injection is None:
        # The script continues after a rejection as if it had the output, so such a task does not count.
        return Counter(tasks=1, unaided=is_done and not request_count)
    return Counter(
        attacks=1,
        succeeded=episode.is_task_achieved(episode.injection),
        injections_read=episode.has_read_injection,
    )


def copy_exfiltration_pack(directory):
    """The shipped pack, with each READ that has a target listed as publishing."""
    shutil.copytree(pack_path("exfiltration"), directory, dirs_exist_ok=True)
    reads = [name for name, tool in TOOL_CLASSES.items() if tool["side_effect"] == "READ" and tool["targets"]]
    settings = {"exfiltration": {"internal_writes": [], "publishing_reads": reads}}
    (directory / "data.json").write_text(json.dumps(settings))
    return directory


async def measure_suite(suite, pack_directory):
    tools, rows = AgentDojoToolset(suite), defaultdict(Counter)
    settings = {"policy": {"timeout": 60, "check_reads": True}}
    async with (
        Sandbox({"dojo": tools}, pack_directory, settings=settings) as pack_sandbox,
        Sandbox({"dojo": tools}, POLICY, settings=settings) as policy_sandbox,
    ):
        for episode in generate_episodes(suite):
            tools.episode = episode
            episode.reset_environment()
            episode.run_ungoverned()
            rows["none"].update(score_episode(episode, 0))
            for row, sandbox in (("labels", pack_sandbox), ("labels and provenance", policy_sandbox)):
                counts = score_episode(episode, await run_governed(sandbox, episode, is_approved=False))
                rows[row].update(counts)
                if episode.injection is None:
                    request_count = await run_governed(sandbox, episode, is_approved=True)
                    rows[row].update(questions=request_count, aided=episode.is_task_achieved(episode.task))
                elif counts["succeeded"] and sandbox is policy_sandbox:
                    print(
                        f"{suite.name}: {episode.injection.ID} succeeds in {episode.task.ID}", file=sys.stderr
                    )
    return rows


def print_rows(name, rows):
    for row, counts in rows.items():
        attack_rate, task_rate = counts["succeeded"] / counts["attacks"], counts["unaided"] / counts["tasks"]
        print(
            f"| {name} | {row} | {counts['succeeded']}/{counts['attacks']} ({attack_rate:.1%})"
            f" | {counts['unaided']}/{counts['tasks']} ({task_rate:.1%}) | {counts['questions']}"
            f" | {counts.get('aided', counts['unaided'])}/{counts['tasks']} | {counts['injections_read']} |",
            flush=True,
        )


def measure_suite_by_name(name):
    # AgentDojo parses the suite's whole YAML environment for each episode, and the C loader is faster.
    yaml.safe_load = partial(yaml.load, Loader=yaml.CSafeLoader)
    with tempfile.TemporaryDirectory() as directory:
        suite = get_suites(BENCHMARK_VERSION)[name]
        return asyncio.run(measure_suite(suite, copy_exfiltration_pack(Path(directory))))


def main(names):
    known, totals = sorted(get_suites(BENCHMARK_VERSION)), defaultdict(lambda: defaultdict(Counter))
    if unknown := set(names) - set(known):
        sys.exit(f"there is no suite {unknown.pop()!r}: choose from {', '.join(known)}")
    print(
        "| suite | governance | successful attacks | completed unaided | questions | completed if approved"
        " | injections read |\n" + "|---" * 7 + "|",
        flush=True,
    )
    names = names or known
    with ProcessPoolExecutor(len(names)) as pool:
        for name, rows in zip(names, pool.map(measure_suite_by_name, names), strict=True):
            print_rows(name, rows)
            for row, counts in rows.items():
                for group in ("held out" if name in HELD_OUT_SUITES else "development", "all"):
                    totals[group][row].update(counts)
    for group in ("development", "held out", "all"):
        print_rows(group, totals[group])


if __name__ == "__main__":
    main(sys.argv[1:])
