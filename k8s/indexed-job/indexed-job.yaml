# Gives each pod a name that the others can resolve.
apiVersion: v1
kind: Service
metadata:
  name: clickrank-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: clickrank}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: clickrank
spec:
  completionMode: Indexed
  completions: 2  # keep these two and --nnodes equal
  parallelism: 2
  backoffLimit: 12
  podReplacementPolicy: Failed  # a pod is not replaced while it is still saving
  podFailurePolicy:
    rules:
      - action: Ignore  # a drain or a preemption does not use up a retry
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      restartPolicy: Never
      subdomain: clickrank-ranks
      serviceAccountName: clickrank
      terminationGracePeriodSeconds: 600  # time to save a checkpoint
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ranks
          image: clickrank:cuda
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=auto
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=clickrank-0.clickrank-ranks
            - --master-port=29500
            - --shutdown-timeout=570
            - --module
            - clickrank
            - train
            - /config/run.yaml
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
