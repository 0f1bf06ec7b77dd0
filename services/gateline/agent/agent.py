"""Starting and resuming runs."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from gateline.agent import tracing
from gateline.agent.agent_config import AgentConfig, validate_context
from gateline.agent.context import Context, Document
from gateline.agent.conversation import compute_step_budget
from gateline.agent.driver import RunDriver
from gateline.agent.erasure_labels import extract_subjects
from gateline.agent.grant_claims import extract_grant_claims
from gateline.agent.limits import Limits, Stop, to_json_amounts
from gateline.agent.run import Json, Run
from gateline.agent.store import RunStore
from gateline.agent.timestamps import Timestamp, parse_timestamp
from gateline.client.gateway import Gateway, GrantRefused, ToolOffer
from gateline.core import ids, times
from gateline.core.errors import ConfigError

GrantSource = str | Callable[[], str]
"""A grant token, or a function that returns the current token."""


class Agent(AgentConfig):
    """An agent has no connection and no state, so it can drive any number of runs, for any tenant."""

    async def run(
        self,
        gateway: Gateway,
        task: str,
        *,
        grant: GrantSource,
        as_of: Timestamp,
        documents: Iterable[Document] = (),
        context: Mapping[str, Any] | None = None,
        mode: str | None = None,
        limits: Limits | None = None,
        wait: float | None = 0,
        on_start: Callable[[Run], object] | None = None,
    ) -> Run:
        """Start a run and drive it until it stops. `as_of` is a timestamp, or "now" for the current time.

        A parked call suspends the run after `wait` seconds; with None, the run waits until the call is
        decided. `on_start` is called after the run is committed to the log and before the first model
        request. Raises `GrantRefused` if the gates refuse `grant`.
        """
        if not isinstance(task, str):
            raise ConfigError(
                f"`task` must be a trusted str, not {type(task).__name__}: pass untrusted text as a Document"
            )
        limits = self._validate_limits(limits or self.limits)
        static_context = {} if self.context is None or callable(self.context) else self.context
        policy_context = validate_context(
            {**static_context, **(context or {}), **({"mode": mode} if mode else {})}
        )
        as_of_time = None if as_of == "now" else parse_timestamp(as_of, "as_of")
        document_context = Context(
            documents, as_of=as_of_time or times.to_datetime(gateway.log.get_time_ms() + 1)
        )
        store = RunStore(gateway, ids.generate_id(gateway.log.get_time_ms()))
        with tracing.start_run_span(store.run.id, self.model.name) as span:
            tools, grant_claims = await _fetch_tools_and_claims(gateway, grant)
            draft_run = Run(store.run.id, task=task, instructions=self.instructions, as_of=as_of_time)
            token_budget = compute_step_budget(draft_run, tools, self.context_tokens, self.count_tokens)
            selected_documents = document_context.select_documents(token_budget // 2, self.count_tokens)
            content = {
                "task": task,
                "instructions": self.instructions,
                "documents": [document.to_json() for document in selected_documents],
                "context": policy_context,
                "subjects": sorted(
                    extract_subjects(policy_context)
                    | {document.subject for document in selected_documents if document.subject}
                ),
            }
            store.buffer_event("started", {"as_of": as_of_time and as_of_time.isoformat()}, content)
            async with aclosing(await store.claim_run()):
                driver = await self._create_driver(gateway, store, grant, tools, grant_claims, limits)
                if on_start:
                    on_start(store.run)
                await driver.run_until_stopped(wait)
            span.set_attribute("gateline.run.stop", str(store.run.stop))
        return store.run

    async def resume(
        self,
        gateway: Gateway,
        reference: str,
        *,
        grant: GrantSource,
        limits: Limits | None = None,
        wait: float | None = 10,
    ) -> Run:
        """Resume the run whose id or trace id is `reference`, under `limits` or else its stored limits.

        The previous driver gets `RunInterrupted`. A completed run is returned unchanged. The default `wait`
        gives a call that has just been approved enough time to execute.
        """
        async with aclosing(await RunStore(gateway, reference).claim_run()) as store:
            await store.load_events()
            run = store.run
            if run.stop in (Stop.COMPLETED, Stop.ERASED):
                return run
            if run.erased:
                await store.commit_stop(Stop.ERASED)
                return run
            limits = self._validate_limits(limits or run.limits)
            with tracing.start_run_span(run.id, self.model.name) as span:
                try:
                    tools, grant_claims = await _fetch_tools_and_claims(gateway, grant)
                except GrantRefused as refusal:
                    await store.commit_stop(Stop.GRANT, detail=refusal.code.message)
                else:
                    await (
                        await self._create_driver(gateway, store, grant, tools, grant_claims, limits)
                    ).run_until_stopped(wait)
                span.set_attribute("gateline.run.stop", str(run.stop))
        return run

    async def _create_driver(
        self,
        gateway: Gateway,
        store: RunStore,
        grant: GrantSource,
        tools: list[ToolOffer],
        grant_claims: Json,
        limits: Limits,
    ) -> RunDriver:
        driver = RunDriver(self, gateway, store, lambda: _resolve_token(grant), tools)
        fields = {"model": self.model.name, "limits": to_json_amounts(limits), "terms": grant_claims}
        if "session" in grant_claims:
            fields["session"] = grant_claims.pop("session")
        store.buffer_event("taken", fields)
        await store.commit_events()
        return driver

    def _validate_limits(self, limits: Limits) -> Limits:
        if limits.dollars is not None and self.price is None:
            raise ConfigError(
                "`limits.dollars` requires the model's price: Agent(..., price=Price(input, output))"
            )
        return limits


def _resolve_token(grant: GrantSource) -> str:
    return grant() if callable(grant) else grant


async def _fetch_tools_and_claims(gateway: Gateway, grant: GrantSource) -> tuple[list[ToolOffer], Json]:
    token = _resolve_token(grant)
    tools = await gateway.tools(token)
    return tools, extract_grant_claims(token, tools)
