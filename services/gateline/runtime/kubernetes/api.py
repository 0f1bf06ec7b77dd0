"""Reads a release's ConfigMap, and reads and patches its Secrets, through the Kubernetes API."""

import base64
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import httpx2
import lightkube
import msgspec
from lightkube.resources.core_v1 import ConfigMap, Secret
from lightkube.types import PatchType

from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.runtime.kubernetes.release import Release


class KubernetesApi:
    """Connects with KUBECONFIG, else with the pod's service account, else with `~/.kube/config`."""

    def __init__(self, namespace: str | None = None) -> None:
        try:
            # lightkube itself would prefer the service account, unlike kubectl.
            file = os.environ.get("KUBECONFIG")
            config = lightkube.KubeConfig.from_file(file) if file else lightkube.KubeConfig.from_env()
            self._client = lightkube.Client(config, namespace, field_manager="gateline")
        except lightkube.ConfigError as error:
            raise ConfigError(f"cannot connect to Kubernetes: {error}") from None

    def read_release(self, name: str) -> Release:
        with self._translate_errors(f"read the ConfigMap {name}-release"):
            data = self._client.get(ConfigMap, f"{name}-release").data or {}
        try:
            return msgspec.json.decode(data.get("release.json", ""), type=Release)
        except ValueError as error:
            raise ConfigError(f"the ConfigMap {name}-release has no valid release.json: {error}") from None

    def read_secret(self, name: str) -> Mapping[str, str]:
        with self._translate_errors(f"read the Secret {name}"):
            data = self._client.get(Secret, name).data or {}
        return {key: base64.b64decode(value).decode(errors="replace") for key, value in data.items()}

    def update_secret(self, name: str, changes: Mapping[str, str | None]) -> None:
        data = {key: text and base64.b64encode(text.encode()).decode() for key, text in changes.items()}
        with self._translate_errors(f"update the Secret {name}"):
            self._client.patch(Secret, name, {"data": data}, patch_type=PatchType.MERGE)

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        failure = f"cannot {action} in the namespace {self._client.namespace}"
        try:
            yield
        except lightkube.ApiError as error:
            status_code = error.response.status_code
            error_type = UnavailableError if status_code == 429 or status_code >= 500 else CredentialError
            raise error_type(f"{failure}: {error.status.message}") from None
        except httpx2.HTTPError as error:
            raise UnavailableError(f"{failure}: {error!r}") from None
