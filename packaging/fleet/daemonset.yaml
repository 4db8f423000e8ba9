# Runs gpusafed on each GPU node, and offers the runtime to that node's containers.
apiVersion: v1
kind: Namespace
metadata:
  name: gpusafe
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Outside kube-system, GKE admits a pod of this priority only under a quota that names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpusafed
  namespace: gpusafe
spec:
  hard:
    pods: "100000"
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical] }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpusafed
  namespace: gpusafe
data:
  gpusafed.toml: |
    [metrics]
    listen = "0.0.0.0:9486"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpusafed
  namespace: gpusafe
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpusafed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpusafed
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9486"
    spec:
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      # An Xid names its process by the host's pid.
      hostPID: true
      initContainers:
        - name: install
          image: gpusafe:@VERSION@
          command: [/usr/share/gpusafe/install-on-node]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: runtime, mountPath: /node/opt/gpusafe }
            - { name: cdi, mountPath: /node/etc/cdi }
      containers:
        - name: gpusafed
          image: gpusafe:@VERSION@
          command: [/usr/sbin/gpusafed]
          securityContext:
            # Nothing less opens /dev/kmsg and NVIDIA's devices without taking a GPU from others.
            privileged: true
            readOnlyRootFilesystem: true
          ports:
            - { name: metrics, containerPort: 9486 }
          readinessProbe:
            httpGet: { path: /metrics, port: metrics }
          resources:
            requests: { cpu: 50m, memory: 64Mi }
          volumeMounts:
            - { name: policy, mountPath: /etc/gpusafe, readOnly: true }
            - { name: socket, mountPath: /run/gpusafe }
            - { name: events, mountPath: /var/lib/gpusafe }
            # The node's own, so that devices which appear later are seen.
            - { name: devices, mountPath: /dev }
          terminationMessagePath: /run/termination-log
      volumes:
        - name: policy
          configMap: { name: gpusafed }
        - name: runtime
          hostPath: { path: /opt/gpusafe, type: DirectoryOrCreate }
        - name: cdi
          hostPath: { path: /etc/cdi, type: DirectoryOrCreate }
        - name: socket
          hostPath: { path: /run/gpusafe, type: DirectoryOrCreate }
        - name: events
          hostPath: { path: /var/lib/gpusafe, type: DirectoryOrCreate }
        - name: devices
          hostPath: { path: /dev, type: Directory }
