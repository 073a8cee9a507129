# A Ray head in one pod, with nodectl as PID 1. See docs/guides/containers.md.
#
#   kubectl create secret generic ray-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes-pod.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: ray-node
data:
  nodectl.toml: |
    [node]
    http = "0.0.0.0:8780"  # The kubelet probes the pod's address, not loopback.

    [ray]
    head = true            # For a worker node: address = "HEAD_SERVICE:6379"
    args = ["--num-cpus=${CPUS}"]
    stop = { drain_timeout = "100s", timeout = "10s" }
---
apiVersion: v1
kind: Pod
metadata:
  name: ray-node
spec:
  # The longest stop that `nodectl check` shows (110 s), and 10 s for SIGKILL and the report.
  terminationGracePeriodSeconds: 120
  containers:
    - name: ray
      image: registry.example.com/ray-with-nodectl:1  # Yours, with nodectl and Ray installed.
      command: [nodectl, run]
      env:
        # As variables, so that `kubectl exec ray-node -- nodectl status` has them too.
        - {name: NODECTL_CONFIG, value: /etc/nodectl/nodectl.toml}
        - {name: NODECTL_STATE_DIR, value: /var/lib/nodectl}
        - {name: RAY_AUTH_MODE, value: token}
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef: {name: ray-token, key: token}
        - name: CPUS
          valueFrom:
            resourceFieldRef: {resource: limits.cpu}
      ports:
        - {name: health, containerPort: 8780}
        - {name: gcs, containerPort: 6379}
      resources:
        limits: {cpu: "2", memory: 8Gi}
      startupProbe:
        httpGet: {path: /livez, port: health}
        periodSeconds: 2
        failureThreshold: 30
      # nodectl restarts Ray, and replaces its own daemon after 10 s of silence. This waits longer.
      livenessProbe:
        httpGet: {path: /livez, port: health}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: health}
        periodSeconds: 2
        timeoutSeconds: 2
      volumeMounts:
        - {name: config, mountPath: /etc/nodectl}
        - {name: state, mountPath: /var/lib/nodectl}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: config
      configMap: {name: ray-node}
    - name: state  # Outlives a restart of the container, for `nodectl why`.
      emptyDir: {}
    - name: shm  # Ray's object store.
      emptyDir: {medium: Memory}
