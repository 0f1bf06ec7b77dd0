"""Gate 2. Checks that the grant's tenant is the signing harness's tenant, and is not suspended."""

from gateline.core.call_envelope import CallEnvelope
from gateline.core.codes import Code
from gateline.stages.common.decisions import PASS, GateContext, GateDecision, Refuse


def check_call(envelope: CallEnvelope, context: GateContext) -> GateDecision:
    if envelope.claims["tenant"] != envelope.tenant:
        # Another tenant's agent and grant names must not appear in this tenant's audit chain.
        envelope.grant = None
        return Refuse(Code.TENANT_MISMATCH)
    if envelope.tenant in context.control.suspended:
        return Refuse(Code.TENANT_SUSPENDED)
    return PASS
