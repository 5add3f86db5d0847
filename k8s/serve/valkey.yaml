# The live events of a model with counters or histories, which all replicas of the server share.
# Other models never connect to it. It starts once its secret exists:
#   kubectl create secret generic clickrank-state \
#     --from-literal=password="$(openssl rand -hex 24)" --from-literal=token="$(openssl rand -hex 24)"
apiVersion: v1
kind: Service
metadata:
  name: clickrank-valkey
spec:
  selector: {app: clickrank-valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clickrank-valkey
spec:
  podSelector:
    matchLabels: {app: clickrank-valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: clickrank-serve}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: clickrank-valkey
spec:
  serviceName: clickrank-valkey
  selector:
    matchLabels: {app: clickrank-valkey}
  template:
    metadata:
      labels: {app: clickrank-valkey}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          # When memory is full, the keys that are closest to expiring go first.
          command: [valkey-server, --appendonly, "yes", --maxmemory, 3gb, --maxmemory-policy, volatile-ttl]
          args: [--dir, /data, --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {name: clickrank-state, key: password}}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
          volumeMounts:
            - {name: data, mountPath: /data}
          resources:
            limits: {cpu: "1", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
