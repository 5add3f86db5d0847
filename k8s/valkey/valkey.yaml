# The live events of a model with counters or histories, which all replicas of the server share.
# It and the server both read this secret, so make it first:
#   password="$(openssl rand -hex 24)"
#   kubectl create secret generic clickrank-state --from-literal=VALKEY_PASSWORD="$password" \
#     --from-literal=CLICKRANK_STATE="valkey://:$password@clickrank-valkey:6379/0" \
#     --from-literal=CLICKRANK_EVENTS_TOKEN="$(openssl rand -hex 24)"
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
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: clickrank-valkey
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickrank-valkey
spec:
  strategy: {type: Recreate}  # only one server may write the volume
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
          image: valkey/valkey:9
          # When memory is full, the keys that are closest to expiring go first.
          command: [valkey-server, --appendonly, "yes", --maxmemory, 3gb, --maxmemory-policy, volatile-ttl]
          args: [--dir, /data, --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {name: clickrank-state, key: VALKEY_PASSWORD}}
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
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: clickrank-valkey}
