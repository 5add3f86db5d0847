apiVersion: batch/v1
kind: CronJob
metadata:
  name: clickrank-daily
spec:
  schedule: "15 * * * *"  # a run with no new day changes nothing
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      podFailurePolicy:  # a mistake (2) or a stale model (3) needs a person, and a retry cannot help
        rules:
          - action: Ignore  # a drain or a preemption does not use up a retry
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          - action: FailJob
            onExitCodes: {containerName: daily, operator: In, values: [2, 3]}
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: clickrank
          terminationGracePeriodSeconds: 600  # time to save a checkpoint
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: daily
              image: clickrank:cuda
              command: [clickrank, daily, /config/run.yaml]
              envFrom:
                - secretRef: {name: clickrank-storage, optional: true}
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: run, mountPath: /config}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: run, configMap: {name: clickrank-run}}
            - {name: shm, emptyDir: {medium: Memory}}
