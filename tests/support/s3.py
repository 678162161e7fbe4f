"""A TCP proxy that injects faults between a client and an S3 server on loopback."""

import socket
import socketserver
import threading
from contextlib import suppress

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}


class FaultInjectingProxy(socketserver.ThreadingTCPServer):
    """Drops every connection while `is_down`, and truncates `truncation_count` downloads of `truncated_file`."""

    daemon_threads = True

    def __init__(self, server_address):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream_address = server_address
        self.is_down = False
        self.truncation_count = 0
        self.truncated_file = b""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with socket.create_connection(self.upstream_address) as server, suppress(OSError):
            requests = []
            threading.Thread(target=self._forward_requests, args=(client, server, requests), daemon=True).start()
            while (response := server.recv(65536)) and not self.is_down:
                if self._should_truncate(requests[-1], response):
                    self.truncation_count -= 1
                    client.sendall(response[:1500])
                    return
                client.sendall(response)

    def _should_truncate(self, request, response):
        is_download = request.startswith(b"GET") and self.truncated_file in request
        return is_download and self.truncation_count > 0 and len(response) > 2000

    def _forward_requests(self, client, server, requests):
        with suppress(OSError):
            while (request := client.recv(65536)) and not self.is_down:
                requests.append(request[:200])
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)
