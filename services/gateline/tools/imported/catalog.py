"""Builds a catalog from the definitions that are both pinned and still listed by the upstream."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gateline.core.catalog import Catalog, ImportedTool, SideEffect, ToolSpec
from gateline.core.errors import GatelineError
from gateline.core.sessions import UNCLASSIFIED_LABELS
from gateline.core.settings import ToolsetSettings
from gateline.tools.definition import ToolAnnotations, ToolDefinition, ToolRateLimit
from gateline.tools.imported.digests import compute_definition_digest
from gateline.tools.imported.lock_file import LockedToolset
from gateline.tools.imported.rules import check_rules, resolve_table
from gateline.tools.imported.upstream import Definition, Listing
from gateline.tools.spec import build_spec, compile_input_schema


def build_catalog(settings: ToolsetSettings, lock: LockedToolset, listing: Listing) -> Catalog:
    prefix, tables = settings.upstream.get("prefix", ""), settings.upstream.get("tools", {})
    listed = {definition.name: definition for definition in listing.definitions}
    known_names = dict.fromkeys([*listed, *listing.withheld, *lock.definitions])
    warnings = check_rules(settings, known_names)
    specs, withheld = [], {}
    for name in known_names | tables:
        if not (table := resolve_table(settings, name)).get("enabled", True):
            continue
        pinned = find_pinned_definition(settings, lock, listing, name)
        if name in listing.withheld:
            withheld[prefix + name] = listing.withheld[name]
        elif name not in listed:
            withheld[prefix + name] = "the upstream does not list it"
        elif pinned is None and "digest" not in tables.get(name, {}):
            withheld[prefix + name] = "it is new: run `gateline tools import`"
        elif pinned is None or compute_definition_digest(pinned) != compute_definition_digest(listed[name]):
            withheld[prefix + name] = "its definition has changed: run `gateline tools diff` to review it"
        else:
            try:
                specs.append(build_imported_spec(settings, pinned, table, lock.instructions))
            except GatelineError as error:
                withheld[prefix + name] = str(error)
    return Catalog(specs, withheld, warnings=warnings)


def find_pinned_definition(
    settings: ToolsetSettings, lock: LockedToolset, listing: Listing, name: str
) -> Definition | None:
    """Return the definition in `lock`, or else the listed one if the `digest` in its table still matches."""
    if name in lock.definitions:
        return lock.definitions[name]
    legacy_digest = settings.upstream.get("tools", {}).get(name, {}).get("digest")
    if legacy_digest and legacy_digest == listing.legacy_digests.get(name):
        return next((definition for definition in listing.definitions if definition.name == name), None)
    return None


def build_imported_spec(
    settings: ToolsetSettings, definition: Definition, table: Mapping[str, Any], instructions: str
) -> ToolSpec:
    """Takes the annotations from `table`. The upstream's hints never reach a policy."""
    compile_input_schema(definition.input_schema)
    table = {"side_effect": definition.side_effect, **table}
    effect, limit, protocol = table["side_effect"], table.get("rate_limit"), settings.protocol or ""
    spec = build_spec(
        ToolDefinition(
            name=settings.upstream.get("prefix", "") + definition.name,
            description=definition.description,
            input_schema=definition.input_schema,
            output_schema=definition.output_schema,
            annotations=ToolAnnotations(
                read_only=effect == SideEffect.READ,
                destructive=effect == SideEffect.WRITE,
                idempotent=table.get("idempotent", False),
            ),
            handler=dict,  # Never called: the upstream runs the tool.
            rate_limit=ToolRateLimit(limit["max"], limit["per"], limit.get("by")) if limit else None,
            capability_manifest={"labels": UNCLASSIFIED_LABELS, **table, "security_tier": table.get("tier")},
        )
    )
    return replace(
        spec,
        side_effect=effect,
        key=table.get("idempotency_key") if effect == SideEffect.PROPOSE else spec.key,
        annotations=spec.annotations | {protocol: True},
        imported=ImportedTool(
            protocol=protocol,
            name=definition.name,
            digest=compute_definition_digest(definition),
            binding=definition.binding,
            table=table,
            title=definition.title,
            hints=definition.hints,
            instructions=instructions,
        ),
    )
