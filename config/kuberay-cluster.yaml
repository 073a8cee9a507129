# A RayCluster whose nodes run under nodectl, from the image of config/Dockerfile.
# See docs/guides/containers.md.
#
#   kubectl create secret generic ray-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f kuberay-cluster.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodectl
data:
  nodectl.toml: |
    [ray]  # KubeRay's command line says which node this is.
    stop = { drain_timeout = "100s", timeout = "10s" }
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: with-nodectl
spec:
  headGroupSpec:
    rayStartParams: {}
    template: &pod
      spec:
        # The longest stop that `nodectl check` shows (110 s), and 10 s for SIGKILL and the report.
        terminationGracePeriodSeconds: 120
        containers:
          - name: ray
            image: registry.example.com/ray-with-nodectl:1  # Yours.
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: ray-token, key: token}
            lifecycle:
              preStop:
                exec:
                  command: [/bin/sh, -c, ray stop]
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: config, mountPath: /etc/nodectl}
        volumes:
          - name: config
            configMap: {name: nodectl}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template: *pod
