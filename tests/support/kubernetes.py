"""A real API server and job controller on loopback, with a stand-in for the kubelet."""

import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.kubelet import Kubelet
from tests.support.site import free_port, wait_for
from tests.support.team import kill_with_children

TOKEN = "test-token"
CONTROLLERS = "job,garbagecollector,serviceaccount,namespace,resourcequota"


class Cluster:
    """An administrator's access. `variables` and `target` are what pixkiln needs to use it."""

    def __init__(self, folder, address, python):
        self.folder = folder
        self.config = folder / "kubeconfig"
        self._client = httpx.Client(
            base_url=f"{address}/api/v1/namespaces/",
            headers={"Authorization": f"Bearer {TOKEN}"},
            verify=False,
            trust_env=False,
        )
        server = {"server": address, "insecure-skip-tls-verify": True}
        kubeconfig = {
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "clusters": [{"name": "test", "cluster": server}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(kubeconfig))
        self.variables = {
            "KUBECONFIG": str(folder / "worker"),
            "KUBECACHEDIR": str(folder / "cache"),
        }
        self.kubelet = Kubelet(folder, self.api)
        self.target = {
            "kind": "kubernetes",
            "image": "trainer:1",
            "python": str(python),
            "folder": str(folder / "shared"),
            "claim": "shared",
            "nodes": 2,
            "gpus": 0,
            "env": {"OMP_NUM_THREADS": "1"},
        }

    def api(self, method, path, body=None):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._client.request(
            method, f"default/{path}", json=body, headers={"Content-Type": content_type}
        )
        return reply.raise_for_status().json()

    def has(self, path):
        try:
            self.api("GET", path)
        except httpx.HTTPError:
            return False
        return True

    def kubectl(self, line, items=None):
        command = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.folder}/cache"]
        document = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return subprocess.check_output([*command, *line.split()], input=document, text=True)

    def write_worker_kubeconfig(self):
        """pixkiln's kubectl gets only the rights that deployments/worker.yaml gives."""
        self.kubectl(f"apply -f {Path(__file__).parents[2]}/deployments/worker.yaml")
        token = self.kubectl("create token pixkiln-worker").strip()
        Path(self.variables["KUBECONFIG"]).write_text(self.config.read_text().replace(TOKEN, token))

    def add_claim(self, name):
        """The kubelet's stand-in mounts the folder of that name."""
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.api("POST", "persistentvolumeclaims", {"metadata": {"name": name}, "spec": spec})
        (self.folder / name).mkdir()

    def objects(self):
        """The names of all objects that belong to an attempt."""
        return self.kubectl("get jobs,pods,services,secrets -l pixkiln/attempt -o name").split()

    def pod(self, index):
        """The name of the running pod with this index in its Job."""
        running = self.api("GET", "pods?fieldSelector=status.phase=Running")["items"]
        pod = next(pod for pod in running if pod["spec"]["hostname"].endswith(f"-{index}"))
        return pod["metadata"]["name"]

    def evict(self, name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api("POST", f"pods/{name}/eviction", body)


@contextmanager
def kubernetes_cluster(folder, python):
    port = free_port()
    cluster = Cluster(folder, f"https://127.0.0.1:{port}", python)
    with _control_plane(cluster, port):
        cluster.write_worker_kubeconfig()
        cluster.add_claim("shared")
        with _running(cluster.kubelet):
            yield cluster


@contextmanager
def _control_plane(cluster, port):
    folder = cluster.folder
    etcd_url = f"http://127.0.0.1:{free_port()}"
    (folder / "tokens").write_text(f"{TOKEN},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    with ExitStack() as stack, (folder / "servers.log").open("w") as log:

        def start(program, **options):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            process = psutil.Popen([program, *flags], stderr=log)
            stack.callback(kill_with_children, process)

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd_url,
            advertise_client_urls=etcd_url,
            listen_peer_urls=f"http://127.0.0.1:{free_port()}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd_url,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=folder / "certificates",
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_key_file=folder / "key",
            service_account_signing_key_file=folder / "key",
            service_account_issuer="test",
        )
        wait_for(lambda: cluster.has("pods"), 120, "API server")
        start(
            "kube-controller-manager",
            kubeconfig=cluster.config,
            secure_port=0,
            leader_elect="false",
            controllers=CONTROLLERS,
        )
        wait_for(lambda: cluster.has("serviceaccounts/default"), 120, "controllers")
        yield


@contextmanager
def _running(kubelet):
    stop = threading.Event()

    def reconcile_until_stopped():
        while not stop.wait(0.3):
            with suppress(httpx.HTTPError):  # The pod has just changed, or gone.
                kubelet.reconcile()

    thread = threading.Thread(target=reconcile_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        for process in kubelet.running.values():
            kill_with_children(process)
