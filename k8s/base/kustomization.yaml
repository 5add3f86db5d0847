apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [service-account.yaml]
configMapGenerator:
  - name: clickrank-run
    files: [run.yaml]
# Kustomize cannot rewrite a hashed name inside the custom resources.
generatorOptions: {disableNameSuffixHash: true}
