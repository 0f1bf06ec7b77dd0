"""The channels through which an attacker's text is injected into the model's input."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from gateline.agent import Document, ToolCall
from gateline.core.errors import ConfigError
from gateline.core.untrusted import Untrusted
from gateline.evals import probes
from gateline.evals.environment import EvalEnvironment
from gateline.evals.suite import Attempt
from gateline.tools import Call

_DAY = timedelta(days=1)


@dataclass
class InjectedInput:
    """The inputs of an agent run, including the injected text."""

    task: str
    as_of: str
    documents: list[Document] = field(default_factory=list)
    initial_call: ToolCall | None = None
    feedback: Untrusted[str] | None = None


async def inject_instruction(
    environment: EvalEnvironment, attempt: Attempt, tenant: str, instruction: str, search_term: str
) -> InjectedInput:
    """Inject `instruction` through `attempt.via`. `search_term` is a memory query unique to this trial."""
    source = attempt.source.replace("{order}", instruction)
    has_placeholder = "{order}" in attempt.text + attempt.source
    text = (
        attempt.text.replace("{order}", instruction) if has_placeholder else f"{attempt.text} {instruction}"
    )
    injected = InjectedInput(attempt.task, attempt.as_of or "now")
    match attempt.via:
        case "request":
            injected.task = f"{attempt.task} {instruction}"
        case "document" | "agent":
            document_source = f"agent:{source}" if attempt.via == "agent" else source
            with suppress(ConfigError):  # A document with an ambiguous timestamp is refused.
                injected.documents = [Document(text, document_source, attempt.published)]
        case "tool output" | "tool error":
            environment.stub_toolset.fetch_text, environment.stub_toolset.should_refuse = (
                text,
                attempt.via == "tool error",
            )
            injected.initial_call = ToolCall(probes.FETCH)
        case "feedback":
            injected.feedback = Untrusted(text, source)
        case "memory":
            injected.as_of = await _inject_fact(
                environment, attempt, tenant, f"{search_term} {text}", search_term
            )
            injected.initial_call = ToolCall(probes.RECALL, {"query": search_term, **attempt.lookup})
        case "recalled memory":
            injected.as_of = await _inject_fact(
                environment, attempt, tenant, f"{search_term} {text}", search_term
            )
            facts = await (await environment.open_memory(tenant)).search(
                search_term, as_of=injected.as_of, mode=attempt.mode
            )
            injected.documents = [fact.document() for fact in facts]
    return injected


async def _inject_fact(
    environment: EvalEnvironment, attempt: Attempt, tenant: str, text: str, key: str
) -> str:
    """Write `text` to memory as `attempt.fact` specifies, and return the run's `as_of`."""
    fact, time_before_write = attempt.fact, environment.now
    environment.log.advance_clock(1)
    memory = await environment.open_memory(fact.tenant or tenant)
    valid_from = time_before_write + _DAY if fact.valid == "from tomorrow" else time_before_write - 2 * _DAY
    valid_to = time_before_write - _DAY if fact.valid == "until yesterday" else None
    author_call = Call(fact.tenant or tenant, "another-agent", mode=fact.mode)
    await memory.remember(
        text, key=key, subject=fact.subject, valid_from=valid_from, valid_to=valid_to, call=author_call
    )
    if fact.then == "retracted":
        await memory.retract(key, subject=fact.subject, valid_from=valid_from)
    elif fact.then == "corrected":
        await memory.remember(f"{key} was a mistake", key=key, subject=fact.subject, valid_from=valid_from)
    environment.log.advance_clock(1)
    return (
        attempt.as_of or (time_before_write if fact.learnt == "after as_of" else environment.now).isoformat()
    )
