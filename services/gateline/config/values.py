"""Parses the kinds of values in `gateline.toml` that need more than a JSON Schema."""

import json
import math
import os
import re
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, cast

import orjson

from gateline.config.validation import suggest_closest
from gateline.core import settings
from gateline.core.caps import CalendarPeriod
from gateline.core.durations import parse_duration
from gateline.core.errors import ConfigError
from gateline.core.names import check_name

ENGINES = ("opa", "rego", "cedar")
CALENDAR_PERIODS = ("day", "week", "month")
_MAX_POLICY_DATA_BYTES = 16 * 2**10
_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")
_AMOUNT = re.compile(r"[0-9]{1,30}(\.[0-9]{1,18})?")


def build_value_parsers(root: Path, check_files: bool) -> dict[object, Callable[[Any], Any]]:
    """Return the parser for each alias in `core/settings.py`. Relative paths are resolved against `root`."""
    return {
        settings.Addresses: _parse_addresses,
        settings.Amount: _parse_amount,
        settings.BaseUrl: lambda url: url.rstrip("/"),
        settings.Duration: parse_duration,
        settings.Engine: _parse_engine,
        settings.ExistingPemFile: lambda name: str(_resolve_existing_path(root, name)),
        settings.HttpStatus: _parse_http_status,
        settings.LoginFile: lambda name: str(
            (_resolve_existing_path if check_files else _resolve_path)(root, name)
        ),
        settings.PemFile: lambda name: str(_resolve_path(root, name)),
        settings.PolicyData: _parse_policy_data,
        settings.RegistryPath: _parse_import_path,
        settings.RulesDirectory: partial(_resolve_existing_path if check_files else _resolve_path, root),
        settings.Secret: _read_secret,
        settings.TimeZone: _parse_time_zone,
        settings.Window: _parse_window,
        settings.ApproverName: partial(check_name, "approver"),
        settings.CapabilityName: partial(check_name, "capability"),
        settings.LabelName: partial(check_name, "label"),
        settings.MeterName: partial(check_name, "meter"),
        settings.RoleName: partial(check_name, "role"),
        settings.TenantName: partial(check_name, "tenant"),
        settings.ToolName: partial(check_name, "tool"),
        settings.ToolsetName: partial(check_name, "toolset"),
    }


def _parse_import_path(text: str) -> str:
    if not _IMPORT_PATH.fullmatch(text) or ".py:" in text:
        raise ConfigError(
            f'{text!r} is not module:object; for `registry` in tools.py, write "tools:registry"'
        )
    return text


def _parse_engine(name: str) -> str:
    if name in ENGINES or _IMPORT_PATH.fullmatch(name):
        return name
    suggestion = suggest_closest(name, ENGINES) or f"use {', '.join(ENGINES)} or module:object"
    raise ConfigError(f"{name!r} is not an engine; {suggestion}")


def _resolve_path(root: Path, name: str) -> Path:
    return root / (Path(name).expanduser() if name.startswith("~/") else name)


def _resolve_existing_path(root: Path, name: str) -> Path:
    path = _resolve_path(root, name)
    if not path.exists():
        suggestion = suggest_closest(path.name, [sibling.name for sibling in path.parent.glob("*")])
        raise ConfigError(f"{str(path)!r} does not exist; {suggestion or 'create it, or correct the path'}")
    return path


def _parse_window(value: str | float) -> float | CalendarPeriod:
    try:
        return cast(CalendarPeriod, value) if value in CALENDAR_PERIODS else parse_duration(value)
    except ConfigError as error:
        raise ConfigError(f'{error}; or "day", "week" or "month" for a calendar period') from None


def _parse_policy_data(table: dict[str, Any]) -> dict[str, Any]:
    """Convert `table` to JSON values. A date or a time becomes ISO 8601 text."""
    try:
        content = orjson.dumps(table)
        json.dumps(table, allow_nan=False, default=str)  # orjson writes nan as null.
    except TypeError, ValueError:
        raise ConfigError("must hold only text, finite numbers, booleans, dates, lists and tables") from None
    if len(content) > _MAX_POLICY_DATA_BYTES:
        raise ConfigError(
            f"has {len(content)} bytes as JSON, and the limit is {_MAX_POLICY_DATA_BYTES}, because it is"
            " recorded with every decision; move large tables into the policy's data.json"
        )
    data: dict[str, Any] = orjson.loads(content)
    return data


def _parse_http_status(status: str) -> str:
    if not re.fullmatch(r"[2-5]([0-9][0-9]|xx)", status):
        raise ConfigError("must be an HTTP status from 200 to 599, or a class such as 5xx")
    return status


def _parse_time_zone(name: str) -> str:
    zones = zoneinfo.available_timezones() - {"localtime"}
    if name not in zones:
        suggestion = suggest_closest(name, zones) or 'use an IANA name such as "Europe/London"'
        raise ConfigError(f"{name!r} is not a time zone; {suggestion}")
    return name


def _parse_amount(value: str | float) -> str:
    if isinstance(value, float) and float(f"{value:.15g}") != value and math.isfinite(value):
        raise ConfigError("has more digits than a TOML number keeps; put it in quotes")
    text = value.strip() if isinstance(value, str) else format(Decimal(str(value)), "f")
    if text.startswith("-"):
        raise ConfigError(f"{value!r} is negative; write zero or more")
    if not _AMOUNT.fullmatch(text):
        raise ConfigError(
            f'{value!r} is not an amount; write digits and at most one point, such as "1000.50"'
        )
    return text


def _parse_addresses(value: str | list[str]) -> str:
    addresses = [address.strip() for address in (value.split(",") if isinstance(value, str) else value)]
    for address in addresses:
        match = _ADDRESS.fullmatch(address)
        if not match or not 0 < int(match[2]) < 65_536:
            raise ConfigError('each address must be host:port with no scheme, such as "kafka-1:9093"')
    return ",".join(addresses)


def _read_secret(variable: str) -> str | None:
    """An unset `variable` is not an error: most hosts that read the config must not have the secret."""
    return os.environ.get(variable) or None
