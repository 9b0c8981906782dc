"""Parts of a pipeline's controller, in this process."""

import asyncio

from flodl_runtime.control.membership import Member


def test_a_members_answer_counts_though_the_heartbeat_is_checked_at_that_moment():
    async def scenario():
        member = Member("a", "one")
        asking = asyncio.create_task(member.answers(60))
        await member.outbox.get()
        await asyncio.sleep(0)
        member.heard.set()
        member.heard.clear()
        return await asking

    assert asyncio.run(scenario())
