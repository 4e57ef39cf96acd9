"""A relay is a link to a port on loopback, which can be cut."""

import asyncio
import contextlib

from testbed.servers import free_port


class Relay:
    def __init__(self, target_port):
        self._target_port, self._port = target_port, free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._ends, self._is_cut = set(), False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self.cut(0)

    async def cut(self, seconds):
        """Abort every open connection, and close each new one for this many seconds."""
        self._is_cut = True
        for end in list(self._ends):
            end.transport.abort()
        await asyncio.sleep(seconds)
        self._is_cut = False

    async def _relay(self, reader, writer):
        """Forward one client's connection to the target port both ways, unless the link is cut."""
        with contextlib.suppress(OSError), contextlib.closing(writer):
            if not self._is_cut:
                far_reader, far_writer = await asyncio.open_connection(
                    "127.0.0.1", self._target_port
                )
                await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        self._ends.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while (data := await reader.read(2**16)) and not writer.is_closing():
                writer.write(data)
        self._ends.discard(writer)
