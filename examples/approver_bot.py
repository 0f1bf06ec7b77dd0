"""An automated approver. It approves small payments, and leaves other requests to human approvers.

gateline tenant add-approver acme limit-bot
python approver_bot.py --tenant acme --as limit-bot --tool pay --argument amount --up-to 250
"""

import argparse
import asyncio
from contextlib import suppress

from gateline import Approver
from gateline.client.approver import VerdictError
from gateline.client.requests import ApprovalRequest


def is_within_limit(request, options):
    # Decide on the arguments alone. They come from the model, whose rationale is untrusted.
    amount = (request.defaults | request.arguments).get(options.argument)
    return request.tool == options.tool and type(amount) in (int, float) and 0 <= amount <= options.up_to


async def main(options):
    async with Approver.connect(options.tenant, options.name) as bot:
        # watch() first yields the open requests, so the bot is stateless and can restart at any time.
        async for request in bot.watch():
            if not isinstance(request, ApprovalRequest) or request.kind != "approval":
                continue
            if options.name in request.signed:
                continue
            if not is_within_limit(request, options):
                print(request.id, "left to a person", flush=True)
                continue
            try:
                await bot.approve(request, f"at most {options.up_to:g}")
                print(request.id, "approved", flush=True)
            except VerdictError as error:  # Another approver may have closed the request first.
                print(request.id, error, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tenant")
    parser.add_argument("--as", dest="name", required=True)
    parser.add_argument("--tool", required=True)
    parser.add_argument("--argument", required=True)
    parser.add_argument("--up-to", type=float, required=True)
    with suppress(KeyboardInterrupt):
        asyncio.run(main(parser.parse_args()))
