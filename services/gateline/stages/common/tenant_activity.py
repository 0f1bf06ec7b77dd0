"""Tells a tenant that is alone, which may use all of a stage's capacity, from one that must share it."""

from dataclasses import dataclass

_ACTIVITY_TIMEOUT_MS = 60_000


@dataclass(slots=True)
class TenantActivity:
    """When tenants last proposed, on any partition of a stage in this process. Only the latest two matter."""

    _tenant: str = ""
    _time: int = 0
    _other_time: int = 0

    def record_proposal(self, tenant: str, now: int) -> None:
        if tenant != self._tenant:
            self._tenant, self._other_time = tenant, self._time
        self._time = now

    def is_alone(self, tenant: str, now: int) -> bool:
        other_time = self._other_time if tenant == self._tenant else self._time
        return abs(now - other_time) >= _ACTIVITY_TIMEOUT_MS
