apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: clickrank
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      failurePolicy: {maxRestarts: 3}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 0  # so that all nodes restart together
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
                    - name: node
                      image: clickrank:cuda
                      # Kubeflow gives torchrun the nodes, ranks and meeting place in PET_* variables.
                      command: [torchrun, --shutdown-timeout=570, --module, clickrank, train, /config/run.yaml]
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
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: clickrank
spec:
  runtimeRef: {name: clickrank, kind: TrainingRuntime}
  trainer:
    numNodes: 2
