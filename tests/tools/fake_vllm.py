"""Stands in for `vllm serve`: an HTTP server that does not notice if its engine's process dies."""

import http.server
import subprocess
import sys


class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()


subprocess.Popen(["VLLM::EngineCore", "300"], executable="sleep")
port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Healthy).serve_forever()
