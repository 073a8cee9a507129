"""http_load.py FOLDER CLIENTS URL[,HEALTH_URL]...: send requests until FOLDER/enough exists.

Each client sends one request after another, to the URLs in turn. Like a balancer, it leaves out
a URL whose HEALTH_URL did not give 200 at the last poll. FOLDER/load-began appears after the
first answers, and FOLDER/load.json has the start, the end and the status of every request. The
status is 0 where no answer came.
"""

import contextlib
import http.client
import itertools
import json
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIFETIME = 240
PATIENCE = 20
POLL = 1.0
PAUSE = 0.05


def get(url, timeout):
    parts = urllib.parse.urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=timeout)) as link:
        try:
            link.request("GET", f"{parts.path}?{parts.query}")
            answer = link.getresponse()
            answer.read()
        except (OSError, http.client.HTTPException):
            return 0
    return answer.status


def main(folder, clients, backends):
    until = time.monotonic() + LIFETIME
    healthy = {url: not health for url, health in backends.items()}
    requests = []

    def going():
        return time.monotonic() < until and not (folder / "enough").exists()

    def poll(url):
        while backends[url] and going():
            healthy[url] = get(backends[url], POLL) == 200
            time.sleep(POLL)

    def send(first):
        turns = itertools.islice(itertools.cycle(backends), first, None)
        while going():
            if healthy[url := next(turns)]:
                began, status = time.monotonic(), get(url, PATIENCE)
                requests.append((began, time.monotonic(), status))
                if len(requests) >= clients and all(healthy.values()):
                    (folder / "load-began").touch()
            time.sleep(PAUSE)

    with ThreadPoolExecutor(clients + len(backends)) as pool:
        list(itertools.chain(pool.map(poll, backends), pool.map(send, range(clients))))
    (folder / "load.json").write_text(json.dumps(requests))


if __name__ == "__main__":
    where, count, *urls = sys.argv[1:]
    main(Path(where), int(count), dict(url.partition(",")[::2] for url in urls))
