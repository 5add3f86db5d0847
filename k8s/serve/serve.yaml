apiVersion: v1
kind: Service
metadata:
  name: clickrank-serve
spec:
  selector: {app: clickrank-serve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickrank-serve
spec:
  replicas: 2
  selector:
    matchLabels: {app: clickrank-serve}
  template:
    metadata:
      labels: {app: clickrank-serve}
    spec:
      serviceAccountName: clickrank
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: clickrank:score
          command: [clickrank, serve, s3://my-bucket/runs/ads/current, --host=0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # a large bundle takes a while to download
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
          lifecycle:
            preStop:  # lets the Service stop sending requests first
              sleep: {seconds: 5}
          envFrom:
            - secretRef: {name: clickrank-storage, optional: true}
            - secretRef: {name: clickrank-state, optional: true}  # see ../valkey
          resources:
            limits: {cpu: "2", memory: 8Gi}  # it starts a worker for each CPU of this limit
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}  # it holds two copies of the bundle during a swap
