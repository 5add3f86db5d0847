apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: clickrank
spec:
  # Without `exec`, a stopped job's shell dies first, and `ray job stop` waits on its orphan.
  entrypoint: exec python -m clickrank run /config/run.yaml train.device=cuda
  backoffLimit: 3  # a new attempt continues from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  # KubeRay adds the command that submits the entrypoint.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      serviceAccountName: clickrank
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: clickrank:cuda
          envFrom:
            - secretRef: {name: clickrank-storage, optional: true}
          resources:
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it runs the driver, and no task or rank
      template:
        spec:
          serviceAccountName: clickrank
          terminationGracePeriodSeconds: 600  # time to save a checkpoint
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: clickrank:cuda
              env:  # else `ray job stop` kills the job after 3 seconds, whether it has saved or not
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "570"}
              envFrom:
                - secretRef: {name: clickrank-storage, optional: true}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: run, mountPath: /config}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: run, configMap: {name: clickrank-run}}
            - {name: shm, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: clickrank
            terminationGracePeriodSeconds: 600  # time to save a checkpoint
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: ray-worker
                image: clickrank:cuda
                env:  # else a drained node ends its ranks after 30 seconds
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "570"}
                envFrom:
                  - secretRef: {name: clickrank-storage, optional: true}
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                volumeMounts:
                  - {name: run, mountPath: /config}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: run, configMap: {name: clickrank-run}}
              - {name: shm, emptyDir: {medium: Memory}}
