# The Avazu Click-Through Rate Prediction contest: 10 days, 40M rows. Not run at full size.
output: runs/avazu
data:
  train: data/avazu/train.csv
  label: click
  time: hour
  time_format: "%y%m%d%H"
  split: {by: time, valid: 0.1, test: 0.1}
features:
  sparse: [C1, banner_pos, site_id, site_domain, site_category, app_id, app_domain, app_category,
    device_id, device_ip, device_model, device_type, device_conn_type,
    C14, C15, C16, C17, C18, C19, C20, C21,
    {name: hour, part: hour}, {name: weekday, column: hour, part: weekday}]
model:
  mlp: [400, 400, 400]
