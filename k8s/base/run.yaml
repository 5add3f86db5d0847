# Replace with your own. Pods share nothing but the object store.
output: s3://my-bucket/runs/ads
data:
  train: s3://my-bucket/logs
  label: clicked
features:
  dense: [price]
  sparse: [user, item]
