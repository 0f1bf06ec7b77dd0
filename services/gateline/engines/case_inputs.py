"""Builds a test case's policy input with the gates' code, using a project's settings and tools."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateline.core.access_rules import gives_role
from gateline.core.catalog import ToolSpec
from gateline.core.codes import Code, Refusal
from gateline.core.control import PolicyEntry, is_policy_checked
from gateline.core.limits import MODES
from gateline.core.policy import Decision, Effect, build_facts, build_policy_input, check_required_context
from gateline.core.roles import describe_role_shortage, holds_role
from gateline.core.settings import Config, PolicySettings, TenantSettings
from gateline.core.validation import Validator

_TOOL_ATTRIBUTES = ("capability", "side_effect", "tier", "annotations")
_STANDALONE_SETTINGS = PolicySettings(check_reads=True)
"""Outside a project there is no `check_reads` setting, so every READ is checked."""


@dataclass(frozen=True)
class CaseEnvironment:
    config: Config | None = None
    policy_path: Path | None = None
    """The resolved path of the rules under test."""
    tools: Mapping[str, ToolSpec] = field(default_factory=dict)

    def prepare_input(self, case_input: dict[str, Any]) -> dict[str, Any] | Decision:
        """Returns the engine's input, or the decision for a call that would never reach the engine."""
        action, actor, decided_at = case_input["action"], case_input["actor"], case_input["decided_at"]
        context = {"mode": "paper", "as_of": decided_at, **case_input["context"]}
        request = {"arguments": action.get("arguments", {}), "context": context}
        tool, settings = self._get_tool(action), self._get_settings(actor.get("tenant"))
        if tool.has_loader or (tool.name not in self.tools and "resource" in case_input):
            request["resource"] = case_input.get("resource", {})
        policy = PolicyEntry(
            bundle="",
            require_context=settings.require_context,
            check_reads=settings.check_reads,
            timeout=settings.timeout,
        )
        try:
            if not tool.supports_mode(context["mode"]):
                raise Refusal(Code.MODE_FORBIDDEN, f"{tool.name} does not run in mode {context['mode']!r}")
            # A case may leave out the arguments that no rule reads.
            if problem := Validator(tool.input_schema | {"required": []}).find_problem(request["arguments"]):
                raise Refusal(Code.ARGUMENTS_INVALID, problem)
            facts = build_facts(tool, request["arguments"], actor, case_input["usage"], decided_at)
            if not is_policy_checked(policy, tool):
                reason = f"the policy is not asked: {tool.name} is a READ that check_reads does not name"
                return Decision(Effect.ALLOW, [reason])
            check_required_context(policy["require_context"], context)
        except Refusal as refusal:
            reason = f"{refusal.code}: {refusal.detail}"
            return Decision(Effect.DENY, [reason], failed=refusal.code == Code.POLICY_ERROR)
        facts["session_labels"] = case_input["session"]["labels"]
        tenant_settings = self._find_tenant_settings(actor.get("tenant"))
        facts["tenant"] = (tenant_settings.policy_data if tenant_settings else {}) | case_input.get(
            "tenant", {}
        )
        input = build_policy_input(facts, request)
        # A case's `without` may remove a field that the gate always sets.
        input["action"] = {name: value for name, value in input["action"].items() if name in action}
        return input

    def find_conflicts(self, case_input: dict[str, Any], explicit_keys: Collection[str]) -> list[str]:
        """Describes each value in the case that contradicts the project, and so matches no real call."""
        action, tenant = case_input["action"], case_input["actor"].get("tenant")
        tool = self._get_tool(action)
        conflicts = [
            f"the case has {name} = {action[name]!r}, but {tool.name} has {getattr(tool, name)!r}"
            for name in _TOOL_ATTRIBUTES
            if name in explicit_keys and name in action and action[name] != getattr(tool, name)
        ]
        if self.config and tenant in self.config.tenants and find_policy(self.config, self.policy_path):
            settings = self.config.tenants[tenant].policy or self.config.policy
            if not settings or get_policy_path(settings, self.config.root) != self.policy_path:
                conflicts.append(f"tenant {tenant} does not use the policy in {self.policy_path}")
        return conflicts

    def find_role_shortage(self, case_input: dict[str, Any], decision: Decision) -> str | None:
        """Describes why the approval stage would refuse `decision`, if the case names a project's tenant."""
        actor = case_input["actor"]
        if not (decision.role and self.config and (tenant := self.config.tenants.get(actor.get("tenant")))):
            return None
        if self.config.identity and gives_role(self.config.identity.access, actor["tenant"], decision.role):
            return None
        holders = [name for name in tenant.approvers if holds_role(name, decision.role, tenant.roles)]
        return describe_role_shortage(
            decision.role, decision.approvers, holders, actor.get("agent", ""), actor.get("on_behalf_of")
        )

    def _find_tenant_settings(self, tenant: str | None) -> TenantSettings | None:
        return self.config.tenants.get(tenant or "", self.config.tenant_defaults) if self.config else None

    def _get_tool(self, action: dict[str, Any]) -> ToolSpec:
        """Returns the project's tool named in `action`, or else a spec built from `action`."""
        name = action.get("tool", "")
        attributes: dict[str, Any] = {"capability": "", "side_effect": "WRITE"} | {
            key: action[key] for key in _TOOL_ATTRIBUTES if key in action
        }
        return self.tools.get(name) or ToolSpec(name, "", {}, modes=list(MODES), **attributes)

    def _get_settings(self, tenant: str | None) -> PolicySettings:
        if (config := self.config) is None:
            return _STANDALONE_SETTINGS
        tenant_policy = (config.tenants[tenant].policy or config.policy) if tenant in config.tenants else None
        return tenant_policy or find_policy(config, self.policy_path) or config.policy or PolicySettings()


def get_policy_path(settings: PolicySettings | None, root: Path) -> Path:
    return (root / (settings.path if settings and settings.path else "policy")).resolve()


def find_policy(config: Config, path: Path | None) -> PolicySettings | None:
    """Returns the first policy table in `config` whose rules are at `path`."""
    tenants = config.tenants.values()
    policies = config.tenant_defaults.policy, config.policy, *(tenant.policy for tenant in tenants)
    return next(
        (policy for policy in policies if policy and get_policy_path(policy, config.root) == path), None
    )
