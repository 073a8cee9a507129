"""A stand-in on loopback for the metadata services of AWS, GCP and Azure."""

import contextlib
import email.utils
import http.server
import json
import threading
import time
import urllib.parse

MACHINE = "workers_3"
_PREEMPTED = "/computeMetadata/v1/instance/preempted"


def scheduled(kind, machines, not_before):
    status = "Scheduled" if not_before else "Started"
    when = email.utils.formatdate(not_before, usegmt=True) if not_before else ""
    return {"EventType": kind, "Resources": machines, "EventStatus": status, "NotBefore": when}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        cloud = self.server
        cloud.asked.append((self.command, self.path))
        if cloud.raw is not None:
            with contextlib.suppress(OSError):
                self.wfile.write(cloud.raw)
            return
        status, body = cloud.answer(self.command, self.path, self.headers)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if self.path.startswith(_PREEMPTED):
            self.send_header("ETag", f"tag-of-{body}")
        with contextlib.suppress(ConnectionError):  # It may have left while its question was held.
            self.end_headers()
            self.wfile.write(body.encode())

    do_PUT = do_GET

    def date_time_string(self, timestamp=None):
        return super().date_time_string(self.server.now())

    def log_message(self, *_):
        pass


class Cloud(http.server.ThreadingHTTPServer):
    """Refuses a request without its cloud's header, as the real ones do."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.asked = []
        self.token = "first"
        self.skew = 0
        self.ends_at = self.raw = None
        self.changed = threading.Event()

    def now(self):
        return time.time() + self.skew

    def config(self, provider, **more):
        return {"preemption": {"provider": provider, "endpoint": f"http://{self.address}", **more}}

    def give_notice(self, seconds):
        self.ends_at = self.now() + seconds
        self.changed.set()

    def answer(self, method, path, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            lifetime = int(headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0))
            return (200, self.token) if 0 < lifetime <= 21600 else (400, "")
        if path == "/latest/meta-data/spot/instance-action":
            if headers["X-aws-ec2-metadata-token"] != self.token:
                return 401, ""
            if not self.ends_at:
                return 404, "<html>404 - Not Found</html>"
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.ends_at))
            return 200, json.dumps({"action": "terminate", "time": when})
        if (url := urllib.parse.urlsplit(path)).path == _PREEMPTED:
            query = dict(urllib.parse.parse_qsl(url.query))
            if (query.get("wait_for_change"), query.get("last_etag")) == ("true", "tag-of-FALSE"):
                self.changed.wait(int(query["timeout_sec"]))
            allowed = headers["Metadata-Flavor"] == "Google"
            return (200, "TRUE" if self.ends_at else "FALSE") if allowed else (403, "")
        if headers["Metadata"] != "true" or "api-version=" not in path:
            return 400, ""
        if path.startswith("/metadata/instance/compute/name?") and "format=text" in path:
            return 200, MACHINE
        if path.startswith("/metadata/scheduledevents?"):
            events = [
                scheduled("Preempt", ["workers_30"], self.now() + 2),
                scheduled("Freeze", [MACHINE], self.now() + 2),
                *([scheduled("Preempt", [MACHINE], self.ends_at)] if self.ends_at else []),
            ]
            return 200, json.dumps({"DocumentIncarnation": 1, "Events": events})
        return 404, ""


@contextlib.contextmanager
def stand_in():
    with Cloud() as cloud:
        serving = threading.Thread(target=cloud.serve_forever, args=[0.01])
        serving.start()
        try:
            yield cloud
        finally:
            cloud.changed.set()
            cloud.shutdown()
            serving.join()
