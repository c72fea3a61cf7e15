"""A TCP relay on loopback that can make one process's link narrow."""

import contextlib
import functools
import socket
import socketserver
import threading
import time

import psutil

BYTES_PER_SECOND = 40_000


@functools.cache
def _owns(pid, address):
    return any(each.laddr == address for each in psutil.Process(pid).net_connections("tcp"))


@contextlib.contextmanager
def relay(address, slow_pid):
    """Yields an address that leads to `address`. `slow_pid.value` is a process id, or 0.

    A job's ranks must all name the same addresses, so all come this way and are told apart by pid.
    """
    host, port = address.split(":")

    class Link(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, int(port))) as shard:
                back = threading.Thread(target=self.pump, args=(shard, self.request), daemon=True)
                back.start()
                self.pump(self.request, shard)
                back.join()

        def pump(self, source, sink):
            with contextlib.suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := source.recv(1 << 16):
                    if (pid := slow_pid.value) and _owns(pid, self.client_address):
                        time.sleep(len(data) / BYTES_PER_SECOND)
                    sink.sendall(data)
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Link) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
