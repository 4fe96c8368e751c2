"""A load balancer on loopback, which can forget its connections and hide that the server has TLS."""

import select
import socket
import socketserver
import struct
import threading
from contextlib import suppress

from sqlalchemy import make_url

ASKS_FOR_TLS = struct.pack("!ii", 8, 80877103)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self._behind = make_url(url)
        self.url = self._behind.set(host="127.0.0.1", port=self.server_address[1])
        self.offers_tls, self.carried, self.connections, self._forgotten = True, bytearray(), 0, 0
        self.drops_after = None
        """Bytes that reach the server, and whose answer is lost with the connection."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def forget_connections(self):
        """A client learns of it only when it next writes."""
        self._forgotten = self.connections

    def finish_request(self, client, _):
        self.connections = number = self.connections + 1
        with suppress(OSError), socket.create_connection((self._behind.host, self._behind.port or 5432)) as server:
            while True:
                [source, *_], _, _ = select.select([client, server], [], [])
                if not (data := source.recv(2**16)) or number <= self._forgotten:
                    return
                if data == ASKS_FOR_TLS and not self.offers_tls:
                    client.sendall(b"N")
                    continue
                self.carried += data
                if self.drops_after and self.drops_after in data:
                    self.drops_after = None
                    self.forget_connections()
                (server if source is client else client).sendall(data)
