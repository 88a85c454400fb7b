"""A stand-in for the kubelet, which runs pods as processes in namespaces of their own."""

import base64
import re

import psutil

MAX_PODS = 4


class Kubelet:
    """Runs each pod's own command, with its variables, its mounts and its Service's names."""

    def __init__(self, folder, api):
        self.folder = folder
        self.api = api
        self.running = {}  # Each pod's process, by the pod's name.
        self.pull_errors = {}  # By the image. A pod with such an image stays pending.
        self.mount_errors = {}  # By a volume's name. A pod with such a volume is never created.
        self.unschedulable = {}  # By the image: the scheduler's message about such a pod.
        self.oom_killed = set()  # The names of the pods whose end is reported as OOMKilled.
        self._terminated = set()

    def reconcile(self):
        """Take each pod one step toward the state that the API server asks for."""
        for pod in self.api("GET", "pods")["items"]:
            name = pod["metadata"]["name"]
            phase = pod["status"]["phase"]
            is_being_deleted = "deletionTimestamp" in pod["metadata"]
            process = self.running.get(name)
            if process and process.poll() is None:
                if is_being_deleted and name not in self._terminated:
                    self._terminated.add(name)
                    process.terminate()
            elif phase == "Running":
                self._report_exit(name, process.returncode)
            elif is_being_deleted:
                self._set_status(name, "Failed" if phase == "Pending" else phase)
                self.api("DELETE", f"pods/{name}?gracePeriodSeconds=0")
            elif phase == "Pending":
                self._start(pod)

    def _set_status(self, name, phase, **state):
        status = {"phase": phase}
        if state:
            container = {"name": "trainer", "image": "-", "ready": False, "state": state}
            status["containerStatuses"] = [container]
        self.api("PATCH", f"pods/{name}/status", {"status": status})

    def _report_exit(self, name, returncode):
        if returncode:
            phase = "Failed"
            terminated = {
                "exitCode": returncode if returncode > 0 else 128 - returncode,
                "reason": "Error",
                "message": (self.folder / name / "output").read_text()[-2000:],
            }
        else:
            phase = "Succeeded"
            terminated = {"exitCode": 0, "reason": "Completed", "message": ""}
        if name in self.oom_killed:
            terminated["reason"] = "OOMKilled"
        self._set_status(name, phase, terminated=terminated)

    def _start(self, pod):
        name = pod["metadata"]["name"]
        spec = pod["spec"]
        (container,) = spec["containers"]
        if container["image"] in self.unschedulable:
            held = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            conditions = [held | {"message": self.unschedulable[container["image"]]}]
            self.api("PATCH", f"pods/{name}/status", {"status": {"conditions": conditions}})
            return
        if "nodeName" not in spec:
            binding = {"metadata": {"name": name}, "target": {"name": "node"}}
            self.api("POST", f"pods/{name}/binding", binding)
        if container["image"] in self.pull_errors:
            waiting = {"reason": self.pull_errors[container["image"]], "message": "no such image"}
            self._set_status(name, "Pending", waiting=waiting)
            return
        for volume in spec["volumes"]:
            if volume["name"] in self.mount_errors:
                self._fail_to_mount(pod, self.mount_errors[volume["name"]])
                return

        variables = {item["name"]: self._variable_value(pod, item) for item in container["env"]}
        pod_folder = self.folder / name
        pod_folder.mkdir(exist_ok=True)
        (pod_folder / "hosts").write_text(self._hosts_file(pod))
        script = [
            f"hostname {spec['hostname']}",
            f"mount --bind {pod_folder}/hosts /etc/hosts",
            "mount -t tmpfs none /mnt",
            *self._mount_commands(spec, pod_folder),
            f'cd {container.get("workingDir", "/")}; exec "$@"',
        ]
        in_namespaces = ["unshare", "--mount", "--uts", "sh", "-ec", "\n".join(script), "-"]
        with (pod_folder / "output").open("w") as output:
            self.running[name] = psutil.Popen(
                [*in_namespaces, *container["command"]],
                env={"PATH": "/usr/bin:/bin", **variables},
                stdout=output,
                stderr=output,
            )
        self._set_status(name, "Running", running={})

    def _fail_to_mount(self, pod, message):
        """The pod's status does not say why it waits. Only an event does."""
        name = pod["metadata"]["name"]
        if "containerStatuses" not in pod["status"]:
            about = {"kind": "Pod", "name": name, "namespace": "default"}
            event = {"involvedObject": about, "reason": "FailedMount", "message": message}
            self.api("POST", "events", {"metadata": {"name": name}, **event})
        self._set_status(name, "Pending", waiting={"reason": "ContainerCreating"})

    def _variable_value(self, pod, variable):
        source = variable.get("valueFrom")
        if not source:
            # $$ stands for one $, and $(NAME) is replaced, here by nothing.
            return re.sub(
                r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "", variable["value"]
            )
        if "secretKeyRef" in source:
            reference = source["secretKeyRef"]
            data = self.api("GET", f"secrets/{reference['name']}")["data"]
            return base64.b64decode(data[reference["key"]]).decode()
        return pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]

    def _hosts_file(self, pod):
        """In place of the cluster's DNS, which needs a headless Service that selects the pod."""
        hostname = pod["spec"]["hostname"]
        subdomain = pod["spec"]["subdomain"]
        service = self.api("GET", f"services/{subdomain}")["spec"]
        assert service["clusterIP"] == "None"
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        job_name = hostname.rpartition("-")[0]
        peers = " ".join(f"{job_name}-{index}.{subdomain}" for index in range(MAX_PODS))
        return f"127.0.0.1 localhost {hostname} {peers}\n"

    def _mount_commands(self, spec, pod_folder):
        """A claim is a folder that all pods share. Any other volume is the pod's own."""
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        commands = []
        for mount in spec["containers"][0]["volumeMounts"]:
            claim = volumes[mount["name"]].get("persistentVolumeClaim")
            source = self.folder / claim["claimName"] if claim else pod_folder / mount["name"]
            source.mkdir(exist_ok=True)
            path = mount["mountPath"]
            commands.append(f"mkdir -p {path}; mount --bind {source} {path}")
        return commands
