"""A real Kubernetes control plane, without nodes, and a stand-in for the kubelet."""

import base64
import json

import yaml

from tests.deploy.peers import DEPLOY, tls_secret
from tests.servers import wait_for

_TOKEN = "the-administrator-of-the-tests"
_CONTROLLERS = "deployment,replicaset,statefulset,job,disruption,serviceaccount"


class Cluster:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        files = sandbox.files(**tls_secret("localhost"), tokens=f"{_TOKEN},admin,1,system:masters")
        crt, key, self._config = files / "tls.crt", files / "tls.key", files / "kubeconfig"
        server = {"server": "https://localhost:6443", "certificate-authority": str(crt)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": _TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(yaml.safe_dump(config))

        log = {"stderr": (sandbox.folder / "control-plane.log").open("w")}
        sandbox.start("etcd", "--data-dir=/tmp/etcd", **log)
        sandbox.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--tls-cert-file={crt}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={files}/tokens",
            "--service-account-issuer=test",
            f"--service-account-key-file={crt}",
            f"--service-account-signing-key-file={key}",
            **log,
        )
        kubeconfig = f"--kubeconfig={self._config}"
        sandbox.wait_for("kubectl", kubeconfig, "get", "--raw=/readyz")
        flags = [f"--controllers={_CONTROLLERS}", "--secure-port=0", "--leader-elect=false"]
        sandbox.start("kube-controller-manager", kubeconfig, *flags, **log)

    def namespace(self, name):
        """A new one, which refuses pods outside the "restricted" Pod Security Standard."""
        namespace = Namespace(self.sandbox, f"--kubeconfig={self._config}", f"--namespace={name}")
        namespace.kubectl("create", "namespace", name)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        namespace.kubectl("label", "namespace", name, *levels)
        return namespace


class Namespace:
    def __init__(self, sandbox, *flags):
        self._sandbox, self._flags = sandbox, flags

    def kubectl(self, *arguments, **options):
        flags = [*self._flags, "--warnings-as-errors"]
        return self._sandbox.run("kubectl", *flags, *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def secret(self, name, files):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        self.kubectl("create", "--filename=-", input=json.dumps(secret | {"stringData": files}))
        return name

    def install(self, values):
        """Installs or upgrades the release "meshplan"."""
        chart = ["meshplan", DEPLOY / "helm", "--values=-"]
        text = json.dumps(values)
        # Helm does not fail on a warning, such as that of an unknown field.
        rendered = self._sandbox.run("helm", *self._flags, "template", *chart, input=text)
        check = ["--dry-run=server", "--server-side", "--force-conflicts", "--validate=strict"]
        self.kubectl("apply", *check, "--filename=-", input=rendered)
        self._sandbox.run("helm", *self._flags, "upgrade", "--install", *chart, input=text)

    def pods(self, service, count):
        """Those behind a Service, once the controllers have made them."""
        labels = self.get("service", service)["spec"]["selector"]
        selector = "--selector=" + ",".join(f"{key}={value}" for key, value in labels.items())
        wait_for(lambda: len(self.get("pods", selector)["items"]) == count)
        return self.get("pods", selector)["items"]

    def container(self, pod, sandbox):
        """The command of a pod's one container, and the options that start it in `sandbox`."""
        spec, metadata = pod["spec"], pod["metadata"]
        (container,) = spec["containers"]
        hostname = spec.get("hostname", metadata["name"])
        if subdomain := spec.get("subdomain"):
            self.get("service", subdomain)  # Without it, the pod has no name in DNS.
            name = f"{hostname}.{subdomain}"
            sandbox.resolve(name, f"{name}.{metadata['namespace']}.svc")
        sandbox.resolve(hostname)

        volumes = {each["name"]: sandbox.files(**self._files(each)) for each in spec["volumes"]}
        options = {
            "hostname": hostname,
            "env": {each["name"]: self._value(each, pod) for each in container.get("env", [])},
            "mounts": {at["mountPath"]: volumes[at["name"]] for at in container["volumeMounts"]},
        }
        return container.get("command", []) + container.get("args", []), options

    def _files(self, volume):
        if "secret" in volume:
            return self._secret(volume["secret"]["secretName"])
        if "configMap" in volume:
            return self.get("configmap", volume["configMap"]["name"])["data"]
        if "persistentVolumeClaim" in volume:
            self.get("pvc", volume["persistentVolumeClaim"]["claimName"])
        return {}

    def _value(self, variable, pod):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secret(name)[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                field, key, _ = path.removeprefix("metadata.").split("'")
                return pod["metadata"][field.removesuffix("[")][key]
        return variable["value"]

    def _secret(self, name):
        data = self.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}
