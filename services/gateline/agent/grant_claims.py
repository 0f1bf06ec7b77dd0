"""The grant claims stored with a run. The token itself is never stored."""

import hashlib
from collections.abc import Sequence

import orjson

from gateline.agent.run import Json
from gateline.client.gateway import ToolOffer
from gateline.core.tokens import read_unverified_claims


def extract_grant_claims(token: str, tools: Sequence[ToolOffer]) -> Json:
    """Read the claims of `token` without verifying it. Pass only a token that the gates just accepted."""
    claims = read_unverified_claims(token)
    return {
        **{
            name: claims.get(name) for name in ("tenant", "on_behalf_of", "capabilities", "ceiling", "budget")
        },
        "agent": claims["sub"],
        **({"session": claims["session"]} if "session" in claims else {}),
        "tools": compute_tools_digest(tools),
    }


def compute_tools_digest(tools: Sequence[ToolOffer]) -> str:
    descriptions = sorted([tool.name, tool.description, tool.input_schema] for tool in tools)
    return hashlib.sha256(orjson.dumps(descriptions, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
