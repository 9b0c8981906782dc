import asyncio
import time

from flodl_runtime.control import clock


def test_no_timeout_runs_out_while_the_event_loop_stalls():
    async def scenario():
        fired, began = [], clock.now()
        asyncio.get_running_loop().call_later(0.9, fired.append, True)

        time.sleep(1)
        assert clock.now() - began < 0.9
        await asyncio.sleep(0.01)

        assert not fired
        assert clock.stalled(within=1) >= 1
        await asyncio.sleep(1.1)
        assert fired

    clock.run(scenario())
