"""Key and credential management. Rotation has two steps: add the new one, then retire the old one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gateline.client.credentials import Credential
from gateline.client.operator import access, oauth
from gateline.client.operator.change import ControlChange
from gateline.client.operator.session import OperatorSession
from gateline.client.operator.tenants import require_tenant
from gateline.core import tokens
from gateline.core.control import TENANT_ROLES, Control
from gateline.core.errors import ConfigError, CredentialError, NotFoundError
from gateline.core.names import check_name
from gateline.core.operator_events import GrantKeyRetiredEvent, HeadKeyRetiredEvent
from gateline.core.principals import format_holder_principal
from gateline.core.tenant_scopes import format_prefix_scope
from gateline.stream.topology import load_topology


@dataclass(frozen=True)
class KeyInfo:
    """The public metadata of an active key or credential."""

    id: str
    kind: str
    """`grant`, `head`, `oauth`, `harness`, `approver`, `auditor`, `issuer`, `oncall` or `stage`."""
    tenant: str | None
    name: str | None
    """The name of the approver or the stage instance."""
    public: str | None
    newest: bool = False
    declared: bool = False
    """Whether the holder is declared in `gateline.toml`, so that `apply` replaces its last credential."""


class KeyManager(OperatorSession):
    async def list_keys(self) -> list[KeyInfo]:
        """Return the active keys and credentials, grouped by holder, oldest first."""
        control = await self.read_control()
        key_infos = [
            KeyInfo(key_id, kind, None, None, entry["public"])
            for kind, entries in (("grant", control.grant_keys), ("head", control.head_keys))
            for key_id, entry in entries.items()
            if "issuer" not in entry
        ]
        key_infos += [KeyInfo(key_id, "oauth", None, None, None) for key_id in oauth.list_token_keys(control)]
        for credential_id, entry in control.credentials.items():
            role, signer = entry["role"], entry["signer"]
            name = entry["name"] if entry["name"] != role or role == "approver" else None
            public = signer and control.approvers[signer]["public"]
            key_infos.append(
                KeyInfo(credential_id, role, entry["tenant"], name, public, False, entry["declared"])
            )
        newest_ids = {(key.kind, key.tenant, key.name): key.id for key in key_infos}
        flagged_keys = [
            replace(key, newest=newest_ids[key.kind, key.tenant, key.name] == key.id) for key in key_infos
        ]
        return sorted(flagged_keys, key=lambda key: (key.tenant or "", key.kind, key.name or ""))

    async def issue_credential(
        self,
        role: str,
        tenant: str | None = None,
        name: str | None = None,
        *,
        public_key: str | None = None,
        save: bool = True,
        profiles: Sequence[str] = (),
        prefix: str | None = None,
    ) -> Credential:
        """Issue a credential for a harness, issuer, auditor, approver or stage. Existing ones stay valid.

        An issuer is held to `profiles`. With `prefix` instead of `tenant`, a harness or an issuer covers
        every tenant, present and future, whose name starts with it.

        If `save` is true, it overwrites the holder's credential file in the operator's home directory.
        """
        if public_key is not None and role != "approver":
            raise ConfigError(f"only an approver has a public key, and `role` is {role!r}")

        def populate_change(change: ControlChange) -> Credential:
            holder = _resolve_holder(change, role, tenant, name, prefix)
            _check_profiles(change, role, profiles)
            self._check_is_revocable(role, holder[2])
            # Inherit `declared`, so that removing an approver from gateline.toml also retires the credentials
            # that were issued by rotation.
            existing_ids = access.group_credentials_by_holder(change).get(holder, ())
            declared = any(
                change.get_entry("credentials", credential_id)["declared"] for credential_id in existing_ids
            )
            credential = access.issue_credential(
                change,
                self.credential,
                *holder,
                public_key=public_key,
                declared=declared,
                profiles=sorted(set(profiles)),
            )
            change.issued_credentials = [credential] if save else []
            return credential

        await self.read_control()
        return await self._commit_exclusive_change(populate_change)

    async def retire_credential(self, credential_id: str) -> None:
        def populate_change(change: ControlChange) -> None:
            if not (entry := change.get_entry("credentials", credential_id)):
                raise NotFoundError("there is no credential with that id: see `gateline keys list`")
            self._check_is_revocable(entry["role"], entry["name"])
            access.retire_credential(change, credential_id)

        await self.read_control()
        await self._commit_exclusive_change(populate_change)

    async def add_approver(self, tenant: str, name: str, public_key: str | None = None) -> Credential:
        """Issue an approver's credential. An existing `name` gets an additional key.

        With `public_key`, the operator never has the secret key.
        """
        return await self.issue_credential("approver", tenant, name, public_key=public_key)

    async def remove_approver(self, tenant: str, name_or_public_key: str) -> None:
        """Retire the approver's credentials. Their signatures on parked calls no longer count."""

        def populate_change(change: ControlChange) -> None:
            approvers = change.control.approvers
            for credential_id, entry in change.control.credentials.items():
                key = approvers.get(entry["signer"] or "")
                if not key or key["tenant"] != tenant:
                    continue
                if name_or_public_key == key["public"] or name_or_public_key.lower() == key["name"].lower():
                    access.retire_credential(change, credential_id)
            if not change.retired_credential_ids:
                raise NotFoundError(f"tenant {tenant!r} has no such approver")

        await self._commit_exclusive_change(populate_change)

    async def rotate_grant_key(self) -> str:
        """Switch to a new grant key and return its id. Existing grants are valid until theirs is retired.

        The key is saved in the operator's credential file. If there is no file, the caller must save
        `self.credential`.
        """
        key = tokens.generate_secret_key()
        await self.read_control()
        key_id = await self._commit_exclusive_change(lambda change: access.add_grant_key(change, key))
        self.credential = replace(self.credential, key=key)
        if self.credential_file:
            try:
                self.credential.save(self.credential_file)
            except OSError as error:
                raise CredentialError(
                    f"cannot save the new key in {self.credential_file}: {error.strerror}."
                    f" The secret of {key_id} is lost, so retire it; the old key still works"
                ) from None
        return key_id

    async def retire_grant_key(self, key_id: str) -> None:
        """Retire a grant key, which revokes every grant that it has signed."""

        def populate_change(change: ControlChange) -> None:
            if key_id == _compute_key_id(self._resolve_grant_key(change.control)):
                raise ConfigError("this key is still in use: rotate it first")
            if key_id not in change.control.list_operator_keys():
                raise NotFoundError("there is no grant key with that id: see `gateline keys list`")
            change.put_entry("grant_keys", key_id, None)
            change.put_entry("retired_keys", key_id, True)
            change.journal_event(change.list_names("tenants"), GrantKeyRetiredEvent(signer=key_id))

        await self._commit_exclusive_change(populate_change)

    async def rotate_head_key(self) -> str:
        """Switch to a new key for signing chain heads and return its id. Auditors need its public key."""

        def populate_change(change: ControlChange) -> str:
            change.needs_credential_refresh = True
            return access.add_head_key(change)

        await self.read_control()
        return await self._commit_exclusive_change(populate_change)

    async def retire_head_key(self, key_id: str) -> None:
        """Remove a head key from auditors' credentials, so that they reject the heads that it signed."""

        def populate_change(change: ControlChange) -> None:
            if change.list_names("head_keys")[-1:] == [key_id]:
                raise ConfigError("this key is still in use: rotate it first")
            if not change.put_entry("head_keys", key_id, None):
                raise NotFoundError("there is no head key with that id: see `gateline keys list`")
            change.journal_event(change.list_names("tenants"), HeadKeyRetiredEvent(signer=key_id))
            change.needs_credential_refresh = True

        await self._commit_exclusive_change(populate_change)

    async def rotate_oauth_key(self) -> str:
        """Switch to a new key for people's upstream tokens and return its id. Connections are kept."""
        await self.read_control()
        return await self._commit_exclusive_change(oauth.rotate_token_key)

    async def retire_oauth_key(self, key_id: str) -> None:
        """Delete an older key. Raises `ConfigError` until the oauth stage has re-encrypted its entries."""
        await oauth.check_token_key_is_unused(self.log, await self.read_control(), key_id)
        await self._commit_exclusive_change(lambda change: oauth.retire_token_key(change, key_id))

    def _check_is_revocable(self, role: str, name: str) -> None:
        """Refuse to rotate or retire a credential that only Kafka checks, if Kafka's logins are external."""
        if role not in (*TENANT_ROLES, "oncall") and (kafka := self.credential.kafka).has_external_logins:
            raise ConfigError(
                f'with logins = "external", only Kafka authenticates this {role} credential, so rotating or'
                " retiring it would have no effect. Change or delete the Kafka login of"
                f" {kafka.prefix}{format_holder_principal(role, None, name)} instead"
            )

    def _resolve_grant_key(self, control: Control) -> str:
        """Return the secret grant key, reloading the credential file if another process has rotated it."""
        is_outdated = control.list_operator_keys()[-1:] != [_compute_key_id(self.credential.key or "")]
        if is_outdated and self.credential_file and self.credential_file.exists():
            saved_credential = Credential.load(self.credential_file)
            if (
                saved_credential.id == self.credential.id
                and _compute_key_id(saved_credential.key or "") in control.grant_keys
            ):
                self.credential = replace(self.credential, key=saved_credential.key)
        return self.credential.key or ""


def _compute_key_id(secret_key: str) -> str:
    return tokens.compute_key_id(tokens.derive_public_key(secret_key))


def _check_profiles(change: ControlChange, role: str, profiles: Sequence[str]) -> None:
    applied = change.control.deployment["profiles"]
    if (role == "issuer") != bool(profiles) or isinstance(profiles, str):
        raise ConfigError("a list of profiles is required for an issuer, and not allowed for another role")
    if unknown := [name for name in profiles if name not in applied]:
        raise ConfigError(f"there is no profile {unknown[0]!r}. Applied: {', '.join(applied) or 'none'}")


def _resolve_holder(
    change: ControlChange, role: str, tenant: str | None, name: str | None, prefix: str | None
) -> tuple[str, str | None, str]:
    if prefix is not None:
        if role not in ("harness", "issuer") or tenant is not None:
            raise ConfigError("a prefix is only for a harness or an issuer, and replaces the tenant")
        return role, format_prefix_scope(prefix), role
    if role == "oncall":
        if tenant is not None or name is None:
            raise ConfigError("an on-call credential needs a name, and covers every tenant")
        return role, None, check_name("person", name)
    if role == "stage":
        stage_instances = load_topology().get_stage_principals(change.control.deployment["toolsets"])
        if name not in stage_instances:
            raise ConfigError(f"`name` is {name!r}; expected one of the stages {', '.join(stage_instances)}")
        return role, None, name
    if role not in load_topology().roles or tenant is None:
        raise ConfigError(
            f"`role` is {role!r} and `tenant` is {tenant!r}; expected the role stage with a name,"
            " or harness, issuer, approver or auditor with a tenant"
        )
    require_tenant(change, tenant)
    if role == "approver" and name is None:
        raise ConfigError("`name` is required for an approver")
    return role, tenant, check_name("approver", name or "") if role == "approver" else role
