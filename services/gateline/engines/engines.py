"""Selects the engine for a policy bundle, and converts every evaluation error to a DENY."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from cachetools import LRUCache

from gateline.core.policy import Decision, PolicyBundle
from gateline.core.settings import OpaSettings
from gateline.engines.contract import (
    LOAD_TIMEOUT,
    DecisionList,
    Evaluator,
    PolicyError,
    build_failure_decision,
    check_confirmable,
    describe_error,
    describe_timeout,
)
from gateline.engines.custom import load_matching_engine
from gateline.engines.scheduling import get_batch_timeout
from gateline.engines.threaded import ThreadedEvaluator

if TYPE_CHECKING:
    from gateline.engines.rego.evaluator import SharedOpaServer

_MAX_CACHED_EVALUATORS = 1024
_PROBE_TIMEOUT = 10.0


class _EvaluatorCache(LRUCache[str, Evaluator]):
    """Evaluators by bundle version. Closes each one that it evicts."""

    @override
    def popitem(self) -> tuple[str, Evaluator]:
        version, evaluator = super().popitem()
        evaluator.close()
        return version, evaluator


class PolicyEngines:
    """Evaluates any bundle. Use it on one event loop.

    A `rego` bundle, and an `opa` bundle when `opa` is None, run on a private OPA process that starts on
    first use, and is installed then if the machine has no OPA binary.
    """

    def __init__(self, *, opa: OpaSettings | None, root: Path) -> None:
        self._opa = opa
        self._root = root
        self._servers: dict[OpaSettings | None, SharedOpaServer] = {}
        self._evaluators = _EvaluatorCache(_MAX_CACHED_EVALUATORS)
        self._unloadable_versions: set[str] = set()

    async def check_bundle(self, bundle: PolicyBundle) -> None:
        """Raise `PolicyError` if `bundle` is invalid, or `UnavailableError` if OPA is unavailable."""
        await self._fetch_private_opa(bundle)
        await self._get_evaluator(bundle).load_bundle()

    async def decide(
        self, bundle: PolicyBundle, inputs: list[dict[str, Any]], timeout: float
    ) -> list[Decision]:
        """Return one decision per input, each evaluated for at most `timeout` seconds. Never raises."""
        decisions: DecisionList = [None] * len(inputs)
        cause, is_loaded = f"the policy did not load within {LOAD_TIMEOUT:g} s", False
        try:
            await self._fetch_private_opa(bundle)
            evaluator = self._get_evaluator(bundle)
            async with asyncio.timeout(LOAD_TIMEOUT):
                await evaluator.load_bundle()
            is_loaded = True
            cause = describe_timeout(timeout)
            async with asyncio.timeout(get_batch_timeout(timeout)):
                await evaluator.decide(inputs, decisions, timeout)
        except TimeoutError:
            pass
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            cause = "the engine was closed"
        except Exception as error:
            cause = describe_error(error)
        if not is_loaded:
            self._unloadable_versions.add(bundle.version)
        return [
            check_confirmable(decision, input) if decision else build_failure_decision(cause, bundle.version)
            for decision, input in zip(decisions, inputs, strict=True)
        ]

    async def find_failure(self, bundles: list[PolicyBundle]) -> str | None:
        """Return why one of `bundles` cannot be evaluated. It starts no engine that no call has needed."""
        cause = f"OPA did not answer within {_PROBE_TIMEOUT:g} s"
        try:
            if self._opa and any(bundle.engine == "opa" for bundle in bundles):
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    await self._get_server(self._opa).server.send_request(
                        "POST", "data/gateline_probe", b"{}"
                    )
            for bundle in bundles:
                if bundle.version in self._unloadable_versions:
                    cause = f"the policy did not load within {LOAD_TIMEOUT:g} s"
                    await asyncio.wait_for(self.check_bundle(bundle), LOAD_TIMEOUT)
                    self._unloadable_versions.discard(bundle.version)
        except TimeoutError:
            return cause
        except Exception as error:
            return describe_error(error)
        return None

    async def aclose(self) -> None:
        while self._evaluators:
            self._evaluators.popitem()
        while self._servers:
            await self._servers.popitem()[1].server.aclose()

    async def _fetch_private_opa(self, bundle: PolicyBundle) -> None:
        """Building OPA takes minutes, which must not count against LOAD_TIMEOUT."""
        is_private = bundle.engine == "rego" or (bundle.engine == "opa" and self._opa is None)
        if is_private and None not in self._servers:
            from gateline import programs

            await asyncio.to_thread(programs.ensure_opa)

    def _get_evaluator(self, bundle: PolicyBundle) -> Evaluator:
        if bundle.version not in self._evaluators:
            self._evaluators[bundle.version] = self._create_evaluator(bundle)
        return self._evaluators[bundle.version]

    def _create_evaluator(self, bundle: PolicyBundle) -> Evaluator:
        if bundle.engine in ("opa", "rego"):
            from gateline.engines.rego.evaluator import RegoEvaluator

            return RegoEvaluator(bundle, self._get_server(self._opa if bundle.engine == "opa" else None))
        if bundle.engine == "cedar":
            try:
                from gateline.engines.cedar import CedarEngine
            except ModuleNotFoundError as error:
                raise PolicyError(
                    "Cedar is an extra: run pip install '.[cedar]' in Gateline's clone"
                ) from error
            return ThreadedEvaluator(lambda: CedarEngine(bundle), bundle.version)
        return ThreadedEvaluator(lambda: load_matching_engine(bundle, self._root), bundle.version)

    def _get_server(self, settings: OpaSettings | None) -> SharedOpaServer:
        from gateline.engines.rego.evaluator import SharedOpaServer

        if settings not in self._servers:
            if settings is None:
                from gateline.engines.rego.private import PrivateOpaServer

                self._servers[None] = SharedOpaServer(PrivateOpaServer())
            else:
                from gateline.engines.rego.remote import RemoteOpaServer

                self._servers[settings] = SharedOpaServer(RemoteOpaServer(settings))
        return self._servers[settings]
