"""Consumes a queue with Python's standard library alone.

    BUCKETLINE_URL=... BUCKETLINE_TOKEN=... python3 consumer.py <queue>

The token needs the scope "consume". Put your own work in handle().
"""

import base64
import http.client
import json
import os
import sys
import threading
import time
import urllib.error
import urllib.request
import zlib

QUEUE_URL = f"{os.environ['BUCKETLINE_URL'].rstrip('/')}/queues/{sys.argv[1]}"
LEASE_MS = 30_000


class LeaseLost(Exception):
    """The message has gone to another consumer, or will."""


class Damaged(Exception):
    """The body is not the one that was stored, and no retry would help."""


class Outage(Exception):
    """S3 could not give the body, which is no fault of the message."""


def handle(message, body):
    """Return to finish the message, or raise to have it retried."""
    order = json.loads(body)
    print(json.dumps({"id": message["id"], "attempt": message["attempt"], "order": order}), flush=True)


def post(path, fields):
    """Sends a request, again and again while the service is busy or away."""
    request = urllib.request.Request(
        QUEUE_URL + path,
        data=json.dumps(fields).encode(),
        headers={"Authorization": f"Bearer {os.environ['BUCKETLINE_TOKEN']}", "Content-Type": "application/json"},
    )
    while True:
        try:
            with urllib.request.urlopen(request, timeout=35) as response:
                return json.loads(response.read() or "{}")
        except urllib.error.HTTPError as error:
            if error.code == 409:
                raise LeaseLost from error
            if error.code < 500 and error.code != 429:
                sys.exit(f"{error.code}: {error.read().decode()}")
            time.sleep(int(error.headers.get("Retry-After", "1")))
        except (OSError, http.client.HTTPException) as error:
            print(f"No answer, trying again: {error}", file=sys.stderr)
            time.sleep(1)


def body_of(message):
    if "bodyUrl" not in message:
        return base64.b64decode(message["bodyBase64"])
    try:
        with urllib.request.urlopen(message["bodyUrl"], timeout=35) as response:
            body, etag = response.read(), response.headers["ETag"]
    except urllib.error.HTTPError as error:
        raise (Damaged if b"NoSuchKey" in error.read() else Outage)(error) from error
    except (OSError, http.client.HTTPException) as error:
        raise Outage(error) from error
    matches = zlib.crc32(body) == message["checksum"] if "checksum" in message else etag == message["etag"]
    if not matches or len(body) != message["size"]:
        raise Damaged("The body does not match its checksum.")
    return body


def keep(lease, finished):
    """Extends the lease for as long as the handler runs."""
    try:
        while not finished.wait(LEASE_MS / 3000):
            post(f"{lease}/extend", {"leaseMs": LEASE_MS})
    except LeaseLost:
        pass  # The ack will be refused too, and that is reported.


def process(message):
    lease = f"/leases/{message['lease']}"
    finished = threading.Event()
    threading.Thread(target=keep, args=(lease, finished), daemon=True).start()
    try:
        handle(message, body_of(message))
    except Damaged as error:
        post(f"{lease}/fail", {"error": f"CORRUPT_PAYLOAD: {error}", "permanent": True})
    except Outage as error:
        print(f"S3 is away: {error}", file=sys.stderr)
        time.sleep(1)
        post(f"{lease}/release", {})
    except Exception as error:
        post(f"{lease}/fail", {"error": repr(error)})
    else:
        post(f"{lease}/ack", {})
    finally:
        finished.set()


while True:
    for leased in post("/leases", {"waitMs": 20_000, "leaseMs": LEASE_MS})["messages"]:
        try:
            process(leased)
        except LeaseLost:
            print(f"The lease on {leased['id']} was lost.", file=sys.stderr)
