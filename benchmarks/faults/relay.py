"""A TCP relay in front of a real server. Cutting it off is an outage, without a slow restart."""

import asyncio
import multiprocessing
import socket
from contextlib import suppress

FORK = multiprocessing.get_context("fork")


class Relay:
    """While it is cut, a request or a reply that arrives is lost, and its connection is reset.

    So a request may also take effect without its sender learning of that.
    """

    def __init__(self, server_port):
        self.is_cut = FORK.RawValue("b", False)
        self.losses = FORK.RawValue("i", 0)
        self._server_port = server_port
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._process = FORK.Process(target=lambda: asyncio.run(self._serve(listener)))
            self._process.start()

    def close(self):
        self._process.kill()
        self._process.join()

    async def _serve(self, listener):
        server = await asyncio.start_server(self._connect, sock=listener)
        await server.serve_forever()

    async def _connect(self, from_client, to_client):
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
        await asyncio.gather(self._copy(from_client, to_server), self._copy(from_server, to_client))

    async def _copy(self, reader, writer):
        with suppress(ConnectionError):
            while block := await reader.read(2**16):
                if self.is_cut.value:
                    self.losses.value += 1
                    break
                writer.write(block)
                await writer.drain()
        writer.close()
