"""An external OPA behind TLS: a real server on loopback, with a self-signed certificate."""

import json
import shutil
from contextlib import aclosing
from dataclasses import replace

import pytest

from gateline import programs
from gateline.core.errors import UnavailableError
from gateline.core.settings import OpaSettings
from gateline.engines import PolicyEngines
from tests.certificates import write_self_signed_certificate
from tests.engines.helpers import ALLOW, ECHO_BUNDLE, build_input, list_outcomes
from tests.project import Project


@pytest.fixture(scope="module")
def tls_opa_settings(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("tls"))
    pem = write_self_signed_certificate(project.root / "opa.pem")
    tls = "--tls-cert-file", pem, "--tls-private-key-file", pem
    options = "--addr=127.0.0.1:0", "--skip-version-check", "--shutdown-grace-period=1"
    with project.start_command("run", "--server", *options, *tls, program=[programs.ensure_opa()]) as server:
        yield OpaSettings(f"https://localhost:{server.wait_for_port()}", ca_file=str(pem))


@pytest.mark.parametrize(
    ("misconfiguration", "cause"),
    [
        ("another CA", "self.signed certificate"),
        ("the system's CAs", "self.signed certificate"),
        ("another name", "not valid for '127.0.0.1'"),
    ],
)
async def test_opa_with_an_untrusted_certificate_decides_nothing(
    tls_opa_settings, tmp_path, misconfiguration, cause
):
    invalid_settings = {
        "another CA": replace(
            tls_opa_settings, ca_file=str(write_self_signed_certificate(tmp_path / "other.pem"))
        ),
        "the system's CAs": replace(tls_opa_settings, ca_file=None),
        "another name": replace(tls_opa_settings, url=tls_opa_settings.url.replace("localhost", "127.0.0.1")),
    }[misconfiguration]
    async with aclosing(PolicyEngines(opa=tls_opa_settings, root=tmp_path)) as engines:
        assert list_outcomes(await engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)], 60)) == ["ALLOW"]
    async with aclosing(PolicyEngines(opa=invalid_settings, root=tmp_path)) as engines:
        assert list_outcomes(await engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)], 60)) == ["failed"]
        with pytest.raises(UnavailableError, match=f"{cause}.*opa.ca_file"):
            await engines.check_bundle(ECHO_BUNDLE)


@pytest.mark.long
def test_apply_refuses_the_wrong_ca_and_with_the_right_one_a_write_is_decided(
    tls_opa_settings, kafka, tmp_path
):
    project = Project.create_from_template(tmp_path, kafka)
    project.add_table("opa", url=tls_opa_settings.url, ca_file="ca.pem")
    ca = write_self_signed_certificate(tmp_path / "ca.pem")
    refused = project.run_command("apply", check=False)
    assert refused.returncode == 1
    assert refused.stderr.startswith("error: cannot trust the certificate of OPA at localhost:")

    shutil.copy(tls_opa_settings.ca_file, ca)
    project.run_command("apply")
    with project.start_worker("all"):
        grant = project.run_command("grant", "issue", "--agent", "bot", "--profile", "support").stdout.strip()
        result = project.run_command(
            "call", "add_note", '{"order_id": "A1", "text": "a"}', "--grant", grant, "--json"
        )
    assert json.loads(result.stdout)["output"] == {"notes": 1}
