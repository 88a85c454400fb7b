"""A real API server and job controller on loopback, and a stand-in for the kubelet."""

import base64
import json
import re
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.site import free_port, wait_for
from tests.support.team import kill_with_children

TOKEN = "test-token"
CONTROLLERS = "job,garbagecollector,serviceaccount,namespace,resourcequota"


class Kubelet:
    """Runs each pod's own command, with its variables, its mounts and its Service's names."""

    def __init__(self, cluster):
        self.cluster, self.api, self.running, self.refusals = cluster, cluster.api, {}, {}
        self.oom_killed, self._signalled = set(), set()

    def look(self):
        for pod in self.api("GET", "pods")["items"]:
            name, leaving = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
            process, is_over = self.running.get(name), pod["status"]["phase"] != "Pending"
            if process and process.poll() is None:
                if leaving and name not in self._signalled:
                    self._signalled.add(name)
                    process.terminate()
            elif pod["status"]["phase"] == "Running":
                self._finish(name, process.returncode)
            elif leaving:
                self._set(name, pod["status"]["phase"] if is_over else "Failed")
                self.api("DELETE", f"pods/{name}?gracePeriodSeconds=0")
            elif not is_over:
                self._start(pod)

    def _set(self, name, phase, **state):
        container = {"name": "trainer", "image": "-", "ready": False, "state": state}
        status = {"phase": phase} | ({"containerStatuses": [container]} if state else {})
        self.api("PATCH", f"pods/{name}/status", {"status": status})

    def _finish(self, name, code):
        tail = (self.cluster.folder / name / "output").read_text()[-2000:] if code else ""
        reason = "OOMKilled" if name in self.oom_killed else "Error" if code else "Completed"
        end = {"exitCode": code if code >= 0 else 128 - code, "reason": reason, "message": tail}
        self._set(name, "Failed" if code else "Succeeded", terminated=end)

    def _variable(self, pod, item):
        source = item.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            data = self.api("GET", f"secrets/{reference['name']}")["data"]
            return base64.b64decode(data[reference["key"]]).decode()
        if source:
            return pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
        return re.sub(r"\$\$|\$\(\w+\)", lambda m: "$" if m[0] == "$$" else "", item["value"])

    def _start(self, pod):
        name, spec = pod["metadata"]["name"], pod["spec"]
        (container,), own = spec["containers"], self.cluster.folder / name
        if "nodeName" not in spec:
            binding = {"metadata": {"name": name}, "target": {"name": "node"}}
            self.api("POST", f"pods/{name}/binding", binding)
        if reason := self.refusals.get(container["image"]):
            self._set(name, "Pending", waiting={"reason": reason, "message": "no such image"})
            return
        variables = {item["name"]: self._variable(pod, item) for item in container["env"]}
        service = self.api("GET", f"services/{spec['subdomain']}")["spec"]
        assert service["clusterIP"] == "None"
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        own.mkdir(exist_ok=True)
        peers = (f"{spec['hostname'].rpartition('-')[0]}-{n}.{spec['subdomain']}" for n in range(4))
        (own / "hosts").write_text(f"127.0.0.1 localhost {spec['hostname']} {' '.join(peers)}\n")
        lines = [f"hostname {spec['hostname']}", f"mount --bind {own}/hosts /etc/hosts"]
        lines.append("mount -t tmpfs none /mnt")
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            claim = volumes[mount["name"]].get("persistentVolumeClaim", {}).get("claimName")
            source = self.cluster.folder / claim if claim else own / mount["name"]
            source.mkdir(exist_ok=True)
            lines.append(
                f"mkdir -p {mount['mountPath']}; mount --bind {source} {mount['mountPath']}"
            )
        lines.append(f'cd {container.get("workingDir", "/")}; exec "$@"')
        with (own / "output").open("w") as output:
            self.running[name] = psutil.Popen(
                ["unshare", "--mount", "--uts", "sh", "-ec", "\n".join(lines), "-"]
                + container["command"],
                env={"PATH": "/usr/bin:/bin", **variables},
                stdout=output,
                stderr=output,
            )
        self._set(name, "Running", running={})


class Cluster:
    def __init__(self, folder, address, python):
        self.folder, self.config = folder, folder / "kubeconfig"
        self._client = httpx.Client(
            base_url=f"{address}/api/v1/namespaces/",
            headers={"Authorization": f"Bearer {TOKEN}"},
            verify=False,
            trust_env=False,
        )
        user = {"name": "test", "user": {"token": TOKEN}}
        place = {"name": "test", "cluster": {"server": address, "insecure-skip-tls-verify": True}}
        context = {"name": "test", "context": {"cluster": "test", "user": "test"}}
        lists = {"users": [user], "clusters": [place], "contexts": [context]}
        self.config.write_text(json.dumps(lists | {"current-context": "test"}))
        self.variables = {
            "KUBECONFIG": str(folder / "worker"),
            "KUBECACHEDIR": str(folder / "cache"),
        }
        self.kubelet = Kubelet(self)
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
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._client.request(
            method, f"default/{path}", json=body, headers={"Content-Type": kind}
        )
        return reply.raise_for_status().json()

    def kubectl(self, line, items=None):
        command = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.folder}/cache"]
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return subprocess.check_output([*command, *line.split()], input=text, text=True)

    def hand_over_to_worker(self):
        """From now on, pixkiln's kubectl has only the rights that deployments/worker.yaml gives."""
        self.kubectl(f"apply -f {Path(__file__).parents[2]}/deployments/worker.yaml")
        token = self.kubectl("create token pixkiln-worker").strip()
        Path(self.variables["KUBECONFIG"]).write_text(self.config.read_text().replace(TOKEN, token))

    def objects(self):
        return self.kubectl("get jobs,pods,services,secrets -l pixkiln/attempt -o name").split()

    def pod(self, index):
        running = self.api("GET", "pods?fieldSelector=status.phase=Running")["items"]
        return next(
            p["metadata"]["name"] for p in running if p["spec"]["hostname"][-1] == str(index)
        )

    def evict(self, name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api("POST", f"pods/{name}/eviction", body)


@contextmanager
def kubernetes_cluster(folder, python):
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    cluster = Cluster(folder, f"https://127.0.0.1:{port}", python)
    (folder / "tokens").write_text(f"{TOKEN},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    with ExitStack() as stack, (folder / "servers.log").open("w") as log:

        def start(program, **flags):
            words = (f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
            stack.callback(kill_with_children, psutil.Popen([program, *words], stderr=log))

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://127.0.0.1:{peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd,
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

        def answers(path):
            with suppress(httpx.HTTPError):
                return cluster.api("GET", path)

        wait_for(lambda: answers("pods"), 120, "API server")
        start(
            "kube-controller-manager",
            kubeconfig=cluster.config,
            secure_port=0,
            leader_elect="false",
            controllers=CONTROLLERS,
        )
        wait_for(lambda: answers("serviceaccounts/default"), 120, "controllers")
        cluster.hand_over_to_worker()
        over = threading.Event()

        def serve():
            while not over.wait(0.3):
                with suppress(httpx.HTTPError):  # The pod has just changed, or gone.
                    cluster.kubelet.look()

        (kubelet := threading.Thread(target=serve)).start()
        try:
            yield cluster
        finally:
            over.set()
            kubelet.join()
            for process in cluster.kubelet.running.values():
                kill_with_children(process)
