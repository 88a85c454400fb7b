"""A server on loopback that speaks Clore's protocol, and hands out real sshd hosts."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from tests.support.hosts import SSHD, configure_sshd
from tests.support.site import free_port, wait_for

KEY = "clore-key-51f0c3"
BOOT = f"""
mount -t tmpfs none /run; mkdir /run/sshd; mount --bind $1/disk /mnt
exec {SSHD} -D -e -p $2 -f $1/sshd_config
"""
DOLLARS_PER_CLORE = 0.02


def server(number, daily, gpu="1x NVIDIA GeForce RTX 4090", **changes):
    """`daily` is in dollars, on demand. Spot is half of that."""
    coins = {"USD-Blockchain": daily, "CLORE-Blockchain": daily / DOLLARS_PER_CLORE}
    return {
        "id": number,
        "rented": False,
        "reliability": 0.99,
        "allowed_coins": list(coins),
        "cuda_version": "12.8",
        "mrl": 72,
        "specs": {"gpu": gpu, "gpuram": 24},
        "price": {
            "on_demand": coins,
            "spot": {coin: price / 2 for coin, price in coins.items()},
            "usd": {"on_demand_usd": daily, "on_demand_clore": daily},
        },
    } | changes


class Container:
    def __init__(self, folder, public_key):
        self.folder, self.port = folder, free_port()
        configure_sshd(folder, folder / "renter")
        (folder / "renter.pub").write_text(public_key)
        command = ["unshare", "--mount", "sh", "-ec", BOOT, "-", folder, str(self.port)]
        with (folder / "log").open("w") as log:
            self.sshd = subprocess.Popen(command, stderr=log, env={"PATH": "/usr/bin:/bin"})
        wait_for(lambda: "listening" in (folder / "log").read_text(), 20, "sshd")
        self._mounts = Path(f"/proc/{self.sshd.pid}/ns/mnt").readlink()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/mnt").readlink() == self._mounts:
                    found.append(process)
        return found

    def end(self):
        if self.sshd.poll() is None:  # Afterwards, its namespace's number may be another's.
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()
            self.sshd.wait()


class Market:
    """`faults` spoils the next requests to an endpoint, each with a name or a function."""

    def __init__(self, folder):
        self.folder, self.servers = folder, [server(1, 12), server(2, 9), server(3, 24)]
        self.orders, self.containers, self.requests, self.faults = [], {}, [], {}
        self.unbootable, self.lock = set(), threading.RLock()

    def add_order(self, number, image="theirs", **more):
        order = {"id": 100 + len(self.orders), "si": number, "image": image, "ct": time.time()}
        self.orders.append(order := order | {"expired": False, "spend": 0} | more)
        return order

    def ours(self):
        return [order for order in self.orders if "asked" in order]

    def open(self):
        return [order["si"] for order in self.ours() if not order["expired"]]

    def end(self, order):
        with self.lock:
            order.update(expired=True, ended=order.get("ended") or time.time())
            if container := self.containers.get(order["id"]):
                container.end()

    def sent(self, endpoint):
        return [at for at, name in self.requests if name == endpoint]

    def marketplace(self, _):
        return {"servers": [s | {"rented": s["id"] in self.open()} for s in self.servers]}

    def my_orders(self, query):
        listed = [o for o in self.orders if "completed=true" in query or not o["expired"]]
        return {"orders": [{k: v for k, v in o.items() if k != "asked"} for o in listed]}

    def create_order(self, body):
        number, others = body["renting_server"], len(self.open())
        if any(order["si"] == number and not order["expired"] for order in self.orders):
            return {"code": 6, "error": "server-already-rented"}
        order = self.add_order(number, body["image"], asked=body, beside=others, creation_fee=0.1)
        if number not in self.unbootable:
            made = Container(self.folder / str(order["id"]), body["ssh_key"])
            self.containers[order["id"]] = made
            order.update(pub_cluster=["127.0.0.1"], tcp_ports=[f"22:{made.port}"])
        return {}

    def cancel_order(self, body):
        self.end(next(order for order in self.orders if order["id"] == body["id"]))
        return {}

    def answer(self, endpoint, key, argument):
        """Returns the status and the reply, or None for a connection that breaks."""
        with self.lock:
            self.requests.append((time.time(), endpoint))
            fault = (self.faults.get(endpoint) or [None]).pop(0)
            if endpoint != "marketplace" and key != KEY:
                return 200, {"code": 3}
            if fault == "late":
                threading.Timer(1.5, self.create_order, [argument]).start()
            if fault in ("lost", "late"):
                return None
            instead = {
                "429": (429, {}),
                "busy": (200, {"code": 5}),
                "502": (502, "<html>"),
                "ignored": (200, {"code": 0}),
                "taken": (200, {"code": 6, "error": "server-already-rented"}),
            }
            if fault in instead:
                return instead[fault]
            reply = 200, {"code": 0} | getattr(self, endpoint)(argument)
        if callable(fault):
            fault()
        return reply


@contextmanager
def clore_market(folder, python):
    market = Market(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            endpoint, _, query = self.path.removeprefix("/v1/").partition("?")
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            found = market.answer(
                endpoint, self.headers["auth"], json.loads(body) if body else query
            )
            if found:
                with suppress(ConnectionError):
                    self.send_response(found[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(found[1]).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
        market.target = {
            "kind": "clore",
            "api_url": f"http://127.0.0.1:{web.server_port}/v1",
            "python": str(python),
            "folder": "/mnt/pixkiln",
            "gpus": 0,
            "budget": 1,
            "env": {"OMP_NUM_THREADS": "1"},
        }
        try:
            yield market
        finally:
            web.shutdown()
            for container in market.containers.values():
                container.end()
            for process in psutil.process_iter(["cmdline", "cwd"]):  # Guards that a failure left.
                with suppress(psutil.Error, OSError):
                    if "clore.sweeping" in " ".join(process.info["cmdline"] or ()):
                        record = Path(process.info["cwd"], "rental.json").read_text()
                        if market.target["api_url"] in record:
                            process.kill()
