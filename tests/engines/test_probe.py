"""An OPA that evaluates rules incorrectly decides nothing. Faults are injected into a real OPA's requests."""

from contextlib import aclosing

import pytest

from gateline.core.errors import ConfigError
from gateline.embedded.opa import OpaServer
from gateline.engines import PolicyEngines
from gateline.engines.rego.private import PrivateOpaServer
from gateline.engines.rego.probe import PROBE_MODULE, PROBE_PACKAGE
from gateline.engines.rego.remote import RemoteOpaServer
from tests.engines.helpers import ALLOW, ECHO_BUNDLE, build_input, list_outcomes

# The faulty releases drop a float's trailing zeros, and do not split a name at an escaped delimiter.
FAULTS = {
    "250000.0 <= 25 is true": (b"if 250000.0", b"if 25"),
    "1000000.0 <= 100.00 is true": (b"if 1000000.0 <= 100.00", b"if 1 <= 1"),
    r"the glob *.exe does not match setup\.exe": (rb'"name": `setup\.exe`', b'"name": `setup_exe`'),
}


def inject_fault(monkeypatch, server_class, fault):
    send_request = server_class.send_request

    async def send_faulty_request(self, method, path, body=b""):
        return await send_request(self, method, path, body.replace(*FAULTS[fault]))

    monkeypatch.setattr(server_class, "send_request", send_faulty_request)


@pytest.mark.parametrize("fault", FAULTS)
async def test_faulty_private_opa_is_refused_with_its_fault(private_engines, monkeypatch, fault):
    inject_fault(monkeypatch, PrivateOpaServer, fault)
    with pytest.raises(ConfigError, match=r"upgrade it to 1\.23\.3") as raised:
        await private_engines.check_bundle(ECHO_BUNDLE)
    assert f"({fault})" in str(raised.value)
    assert (
        list_outcomes(await private_engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)] * 2, 30))
        == ["failed"] * 2
    )


@pytest.mark.parametrize("keeps_rules", [False, True])
async def test_remote_opa_replaced_by_a_faulty_one_stops_deciding(tmp_path, monkeypatch, keeps_rules):
    fault, server = "250000.0 <= 25 is true", OpaServer(tmp_path)
    settings = await server.start_server()
    try:
        async with aclosing(PolicyEngines(opa=settings, root=tmp_path)) as engines:
            assert list_outcomes(await engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)], 30)) == [
                "ALLOW"
            ]
            inject_fault(monkeypatch, RemoteOpaServer, fault)
            if keeps_rules:
                async with aclosing(RemoteOpaServer(settings)) as remote:
                    await remote.send_request("PUT", f"policies/{PROBE_PACKAGE}", PROBE_MODULE.encode())
            else:
                await server.stop_server()
                await server.start_server()
            (decision,) = await engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)], 30)
            assert decision.failed
            assert fault in decision.reasons[0]

            monkeypatch.undo()
            assert list_outcomes(await engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)], 30)) == [
                "ALLOW"
            ]
    finally:
        await server.stop_server()
