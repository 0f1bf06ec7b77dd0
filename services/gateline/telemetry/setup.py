"""Configures a process's telemetry from the standard `OTEL_*` variables and `GATELINE_LOG`."""

import json
import logging
import os
import traceback
from typing import override
from urllib.parse import urlsplit

from gateline.core import times
from gateline.core.addresses import is_loopback_url
from gateline.core.errors import ConfigError

_DEFAULTS = {
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    # All spans of a batch end at once, and would overflow the default queue of 2,048.
    "OTEL_BSP_MAX_QUEUE_SIZE": "65536",
}


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    @override
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": times.to_text(int(record.created * 1000)),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name in ("call", "tenant", "trace") if (value := getattr(record, name, None))},
        }
        if record.exc_info and record.exc_info[0]:
            # Omit the exception's message, which can contain a call's content.
            error_type, _, frames = record.exc_info
            line["exception"] = "".join(traceback.format_tb(frames)) + error_type.__name__
        return json.dumps(line, default=str)


def configure(service_name: str) -> None:
    """Log JSON lines to standard error and, if an exporter is set, export traces and metrics."""
    _configure_logs(service_name)
    exporters = {signal: _select_exporter(signal) for signal in ("TRACES", "METRICS")}
    if not any(exporters.values()) or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    # The SDK's own parser of the standard variables, which OpenTelemetry distributions also use.
    from opentelemetry.sdk._configuration import _OTelSDKConfigurator

    # OTEL_SERVICE_NAME takes precedence over a resource attribute, so it is no mere default.
    attributes = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",")
    is_named = any(attribute.partition("=")[0].strip() == "service.name" for attribute in attributes)
    for name, value in (_DEFAULTS | ({} if is_named else {"OTEL_SERVICE_NAME": service_name})).items():
        os.environ.setdefault(name, value)
    for signal, exporter in exporters.items():
        os.environ[f"OTEL_{signal}_EXPORTER"] = exporter or "none"
        _bypass_proxy_for_loopback(signal)
    try:
        _OTelSDKConfigurator().configure()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise ConfigError(f"the OTEL_* settings cannot be used: {error}") from error


def _select_exporter(signal: str) -> str | None:
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    exporter = os.environ.get(f"OTEL_{signal}_EXPORTER") or (
        "otlp" if any(map(os.getenv, endpoints)) else None
    )
    return None if exporter == "none" else exporter


def _bypass_proxy_for_loopback(signal: str) -> None:
    """The OTLP headers often hold an API key, and exporters take their proxy only from the environment."""
    from urllib.request import getproxies_environment

    endpoint = (
        os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
        or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
        or "http://localhost"
    )
    proxies = getproxies_environment()
    if proxies and proxies.get("no") != "*" and is_loopback_url(endpoint):
        os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), urlsplit(endpoint).hostname]))


def _configure_logs(service_name: str) -> None:
    level = os.environ.get("GATELINE_LOG", "info").upper()
    if level not in ("DEBUG", "INFO", "WARNING", "ERROR"):
        raise ConfigError("GATELINE_LOG must be debug, info, warning or error")
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(service_name))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gateline").setLevel(level)
    # aiokafka logs every retry. The runtime logs unrecoverable errors itself, once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
