"""Emulates a kubelet: runs a pod template's containers as processes, with directories in place of volumes."""

import base64
import itertools
import re
import shutil

from gateline import programs
from tests.health_port import HealthPort, find_free_port
from tests.project import Project

_OPA_ADDRESS = "127.0.0.1:8181"


class FakeKubelet:
    def __init__(self, api_server, directory, image_project, bin_directory, exit_stack):
        self.api_server, self.directory, self.exit_stack = api_server, directory, exit_stack
        self.image_project, self.bin_directory = image_project, bin_directory
        self._pod_numbers = itertools.count(2)

    def create_pod(self, workload):
        name = workload["metadata"]["name"] + "-0"
        return FakePod(self, name, workload["spec"]["template"]["spec"], next(self._pod_numbers))


class FakePod:
    """Each pod has a loopback address of its own, so the chart's ports need no change."""

    def __init__(self, kubelet, name, spec, number):
        self.name, self.address, self._kubelet, self._spec = name, f"127.0.0.{number}", kubelet, spec
        self._api_server, self._root = kubelet.api_server, kubelet.directory / f"{name}-{number}"
        (self._container,) = spec["containers"]
        self._mount_paths = [mount["mountPath"] for mount in self._container["volumeMounts"]]
        self._opa_address = f"127.0.0.1:{find_free_port()}"
        self.project = Project(self.map_path(self._container["workingDir"]))
        shutil.copytree(kubelet.image_project, self.project.root)
        self.mount_volumes()
        self.project.env = self._build_environment()
        self._image_files = self._list_files_outside_volumes()
        for sidecar in spec.get("initContainers", ()):
            self._start_process(programs.ensure_opa(), *sidecar["args"])
            self._wait_for_probe(sidecar, "startupProbe")

    def start_container(self):
        self.command = self._start_process(*self._container["command"])
        return self

    def run_command(self, *arguments, check=True):
        """As `kubectl exec` would. Returns the exit status and the output."""
        command = self._start_process(*arguments)
        exit_status = command.process.wait(150)
        assert not (check and exit_status), command.output
        return exit_status, command.output

    def wait_until_ready(self):
        try:
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                port = self._wait_for_probe(self._container, probe)
        except TimeoutError:
            raise AssertionError(f"{self.name} is not ready:\n{self.command.output}") from None
        return port

    def list_files_written_to_image(self):
        """A read-only root file system would have refused these."""
        return self._list_files_outside_volumes() - self._image_files

    def mount_volumes(self):
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            path, files = self.map_path(mount["mountPath"]), self._read_volume(volumes[mount["name"]])
            if "subPath" in mount:
                path.write_text(files[mount["subPath"]].replace(_OPA_ADDRESS, self._opa_address))
                continue
            path.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (path / name).write_text(text)

    def _read_volume(self, volume):
        if "configMap" in volume:
            return self._api_server.get_object(f"configmaps/{volume['configMap']['name']}")["data"]
        files = {}
        for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
            if secret := source.get("secret"):
                data = self._read_secret(secret.get("secretName") or secret["name"])
                items = secret.get("items")
                files |= {item["path"]: data[item["key"]] for item in items} if items else data
        return files

    def _read_secret(self, name):
        data = self._api_server.get_object(f"secrets/{name}").get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _build_environment(self):
        environment = {"PATH": str(self._kubelet.bin_directory), "TMPDIR": str(self.map_path("/tmp"))}
        fields = {"metadata.name": self.name, "status.podIP": self.address}
        for variable in self._container["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = fields[path]
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = self._read_secret(name)[key]
                case _:
                    value = self._map_mount_paths(variable.get("value", ""))
            environment[variable["name"]] = value
        if self._spec["automountServiceAccountToken"]:
            token = self._api_server.create_token(self._spec["serviceAccountName"])
            environment["KUBECONFIG"] = str(
                self._api_server.write_kubeconfig(self._root / "kubeconfig", token)
            )
        return environment

    def _start_process(self, *arguments):
        def expand_argument(argument):
            argument = self._map_mount_paths(argument).replace(_OPA_ADDRESS, self._opa_address)
            return re.sub(r"\$\((\w+)\)", lambda match: self.project.env[match[1]], argument)

        command = self.project.start_command(*map(expand_argument, map(str, arguments)), program=[])
        self._kubelet.exit_stack.callback(command.process.wait)
        self._kubelet.exit_stack.callback(command.process.kill)
        return command

    def _wait_for_probe(self, container, probe):
        request = container[probe]["httpGet"]
        numbers = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        port = HealthPort(self.address, numbers.get(request["port"], request["port"]))
        port.wait_for_status(request["path"], 200)
        return port

    def map_path(self, path):
        return self._root / path.removeprefix("/")

    def _map_mount_paths(self, text):
        pattern = rf"(?:^|(?<==))({'|'.join(map(re.escape, self._mount_paths))})(?=/|$)"
        return re.sub(pattern, lambda match: str(self.map_path(match[1])), text)

    def _list_files_outside_volumes(self):
        return {
            path
            for path in self._root.rglob("*")
            if not any(path.is_relative_to(self.map_path(mount_path)) for mount_path in self._mount_paths)
            and not path.match("output-*.log")
            and "__pycache__" not in path.parts  # Python ignores a failure to write these.
        }
