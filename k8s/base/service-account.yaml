# For keyless access to the bucket, annotate this account with your cloud's role.
# For keys, create the Secret `clickrank-storage`, whose entries become environment variables.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: clickrank
automountServiceAccountToken: false
