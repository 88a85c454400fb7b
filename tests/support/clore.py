"""A fake Clore: a server on loopback that speaks its protocol, and rents out real sshd hosts."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import psutil

from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.backends.clore.costs import Workload
from pixkiln.tasks.jobs.backends.clore.renting import rent_server
from tests.support.hosts import SSHD, configure_sshd
from tests.support.site import free_port, wait_for

KEY = "clore-key-51f0c3"
GUARD_MODULE = "clore.reaper"
"""Part of the command line of a rental's guard process."""
DOLLARS_PER_CLORE = 0.02
ORDER_IDS = count(100)
"""No two markets share an id, since a home remembers the orders of earlier tests."""
BOOT_SCRIPT = f"""
mount -t tmpfs none /run; mkdir /run/sshd; mount --bind $1/disk /mnt
exec {SSHD} -D -e -p $2 -f $1/sshd_config
"""
ALREADY_RENTED = {"code": 6, "error": "server-already-rented"}
FAULT_REPLIES = {
    "429": (429, {}),
    "busy": (200, {"code": 5}),
    "502": (502, "<html>"),
    "ignored": (200, {"code": 0}),
    "taken": (200, ALREADY_RENTED),
}


def server(number, daily, gpu="1x NVIDIA GeForce RTX 4090", **changes):
    """A marketplace entry. `daily` is the on-demand price in dollars. Spot is half of that."""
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
    """A rented server: an sshd in a mount namespace of its own."""

    def __init__(self, folder, public_key):
        self.folder = folder
        self.port = free_port()
        configure_sshd(folder, folder / "renter")
        (folder / "renter.pub").write_text(public_key)
        command = ["unshare", "--mount", "sh", "-ec", BOOT_SCRIPT, "-", folder, str(self.port)]
        with (folder / "log").open("w") as log:
            self.sshd = subprocess.Popen(command, stderr=log, env={"PATH": "/usr/bin:/bin"})
        wait_for(lambda: "listening" in (folder / "log").read_text(), 20, "sshd")
        self._namespace = Path(f"/proc/{self.sshd.pid}/ns/mnt").readlink()

    def processes(self):
        inside = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/mnt").readlink() == self._namespace:
                    inside.append(process)
        return inside

    def end(self):
        if self.sshd.poll() is None:  # Once sshd has ended, its namespace's number can be reused.
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()
            self.sshd.wait()


class Market:
    """The state behind the API. Server 2 is the cheapest, then 1, then 3.

    `faults` maps an endpoint to a list with one fault for each of its next requests:

    - a key of `FAULT_REPLIES`: that reply is sent, and the request is not carried out;
    - "lost": the connection breaks, and the request is not carried out;
    - "late": the connection breaks, and the order appears 1.5 s later;
    - a function: the request is carried out, and the function is called before the reply is sent.
    """

    def __init__(self, folder):
        self.folder = folder
        self.servers = [server(1, 12), server(2, 9), server(3, 24)]
        self.unbootable = set()  # The ids of the servers that never get an address.
        self.balances = {"USD-Blockchain": 1000, "CLORE-Blockchain": 50}
        self.bids = {}  # Other renters' spot bids, by the server's id.
        self.honours_rental_hours = True
        self.faults = {}
        self.orders = []
        self.containers = {}  # By the order's id.
        self.requests = []  # The time and the endpoint of each.
        self.lock = threading.RLock()

    def add_order(self, server_id, image="theirs", **fields):
        order = {
            "id": next(ORDER_IDS),
            "si": server_id,
            "image": image,
            "ct": time.time(),
            "expired": False,
            "spend": 0,
            **fields,
        }
        self.orders.append(order)
        return order

    def ours(self):
        """The orders that came through the API. "asked" holds the body of each one's request."""
        return [order for order in self.orders if "asked" in order]

    def open(self):
        """The ids of the servers on which one of `ours` is open."""
        return [order["si"] for order in self.ours() if not order["expired"]]

    def end(self, order):
        with self.lock:
            order["expired"] = True
            order.setdefault("ended", time.time())
            if order["id"] in self.containers:
                self.containers[order["id"]].end()

    def count_requests(self, endpoint):
        return sum(name == endpoint for _, name in self.requests)

    def answer(self, endpoint, key, argument):
        """Returns the HTTP status and the reply, or None to break the connection."""
        with self.lock:
            self.requests.append((time.time(), endpoint))
            faults = self.faults.get(endpoint)
            fault = faults.pop(0) if faults else None
            if endpoint != "marketplace" and key != KEY:
                return 200, {"code": 3}
            if fault == "late":
                threading.Timer(1.5, self.create_order, [argument]).start()
            if fault in ("lost", "late"):
                return None
            if fault in FAULT_REPLIES:
                return FAULT_REPLIES[fault]
            reply = {"code": 0} | getattr(self, endpoint)(argument)
        if callable(fault):
            fault()
        return 200, reply

    # The endpoints.

    def marketplace(self, _):
        rented = self.open()
        return {"servers": [entry | {"rented": entry["id"] in rented} for entry in self.servers]}

    def spot_marketplace(self, query):
        bids = self.bids.get(int(query.removeprefix("market=")), [])
        rates = {"USD-Blockchain": 1, "CLORE-Blockchain": DOLLARS_PER_CLORE}
        return {"exists": True, "market": {"offers": bids, "currency_rates_in_usd": rates}}

    def wallets(self, _):
        listed = [{"name": name, "balance": coins} for name, coins in self.balances.items()]
        return {"wallets": listed}

    def my_orders(self, query):
        listed = []
        for order in self.orders:
            if "completed=true" in query or not order["expired"]:
                listed.append({key: value for key, value in order.items() if key != "asked"})
        return {"orders": listed}

    def create_order(self, body):
        server_id = body["renting_server"]
        if any(order["si"] == server_id and not order["expired"] for order in self.orders):
            return ALREADY_RENTED
        # "beside" counts our other open orders. The `market` fixture checks that it is always 0.
        order = self.add_order(
            server_id, body["image"], asked=body, beside=len(self.open()), creation_fee=0.1
        )
        if self.honours_rental_hours and body["type"] == "on-demand":
            order["rental_end"] = order["ct"] + 3600 * body["rental_hours"]
        if server_id not in self.unbootable:
            container = Container(self.folder / str(order["id"]), body["ssh_key"])
            self.containers[order["id"]] = container
            order.update(pub_cluster=["127.0.0.1"], tcp_ports=[f"22:{container.port}"])
        return {}

    def cancel_order(self, body):
        self.end(next(order for order in self.orders if order["id"] == body["id"]))
        return {}


def rent(market, job_key="job", **settings):
    """Only place the order, with no guard, for a server that never boots."""
    market.unbootable = {1, 2, 3}
    target = CloreTarget.model_validate(market.target | settings)
    return rent_server(
        target, Workload(), job_id=job_key, job_key=job_key, on_recorded=lambda _: None
    )


@contextmanager
def clore_market(folder, python):
    """Yields a `Market`, whose `target` is the settings table that rents from it."""
    market = Market(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            endpoint, _, query = self.path.removeprefix("/v1/").partition("?")
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            argument = json.loads(body) if body else query
            response = market.answer(endpoint, self.headers["auth"], argument)
            if response is None:
                return
            status, reply = response
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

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
            _kill_guards(market.target["api_url"])


def _kill_guards(api_url):
    """End the guards that a failed test has left, but only those of this market's rentals."""
    for process in psutil.process_iter(["cmdline", "cwd"]):
        with suppress(psutil.Error, OSError):
            if GUARD_MODULE in " ".join(process.info["cmdline"] or ()) and process.info["cwd"]:
                record = Path(process.info["cwd"], "rental.json").read_text()
                if api_url in record:
                    process.kill()
