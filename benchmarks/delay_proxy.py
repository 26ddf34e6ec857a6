"""A loopback TCP proxy that adds latency. Usage: delay_proxy.py PORT TARGET_PORT SECONDS"""

import asyncio
import sys


async def _forward_stream(
    source: asyncio.StreamReader, target: asyncio.StreamWriter, delay: float
) -> None:
    """Delays each chunk independently, so that `delay` does not limit bandwidth."""
    loop = asyncio.get_running_loop()
    while data := await source.read(2**20):
        loop.call_later(delay, target.write, data)
    loop.call_later(delay, target.close)


async def _run_proxy(port: int, target_port: int, round_trip_seconds: float) -> None:
    async def handle_connection(
        requests: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        responses, server = await asyncio.open_connection("127.0.0.1", target_port, limit=2**20)
        delay = round_trip_seconds / 2
        await asyncio.gather(
            _forward_stream(requests, server, delay), _forward_stream(responses, client, delay)
        )

    listener = await asyncio.start_server(handle_connection, "127.0.0.1", port, limit=2**20)
    print("listening", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(_run_proxy(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
