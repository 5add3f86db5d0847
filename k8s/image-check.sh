#!/usr/bin/env bash
# Builds the CPU and scoring images, and runs the pipeline in them as their own user, with no
# network. It uses Docker if an engine answers, and otherwise buildah and debootstrap, as root.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir --mode=777 "$work/data"

if docker info >/dev/null 2>&1; then
  build() { docker build --file k8s/Dockerfile --tag "clickrank:$1" --build-arg "EXTRA=$2" .; }
  inside() {
    docker run --rm --network none --shm-size 1g --volume "$work/data:/data" "clickrank:$1" \
      sh -euc "umask 0; $2"
  }
else
  buildah=(buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs)
  # This stands in for python:3.11-slim, so that no registry is needed.
  debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm \
    "$work/base" >/dev/null
  chroot "$work/base" python3 -m venv /opt/python
  # Pip gets this machine's settings, and the files that they name, in case it uses a mirror.
  settings=$(python3 -m pip config list | sed -E "s/^[^.]*\.//; s/'//g" | sort -u -t= -k1,1)
  printf '[global]\n%s\n' "$settings" >"$work/base/etc/pip.conf"
  volumes=()
  for path in $(grep -oP '(?<=[= ]|file://)/\S+' <<<"$settings" | sort -u); do
    [[ -e $path ]] && volumes+=(--volume "${path%/simple}:${path%/simple}:ro")
  done
  base=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$base" "$work/base" /
  "${buildah[@]}" config --env PATH=/opt/python/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
  "${buildah[@]}" commit --quiet --rm "$base" base

  build() {
    "${buildah[@]}" bud --isolation chroot --pull=false --from localhost/base "${volumes[@]}" \
      --file k8s/Dockerfile --tag "clickrank:$1" --build-arg "EXTRA=$2" .
    "${buildah[@]}" from --name "$1" "localhost/clickrank:$1"
  }
  inside() {
    unshare --mount --net sh -c 'ip link set lo up && exec "$@"' - \
      "${buildah[@]}" run --isolation chroot --volume "$work/data:/data" "$1" sh -euc "$2"
  }
fi

build cpu cpu
build score ""

inside cpu '
  test "$(id -u)" = 1000
  clickrank demo --output /data/demo train.workers=2
  RAY_ADDRESS=local clickrank preprocess /data/demo/demo.yaml output=/data/on-ray
  clickrank plan /data/demo/demo.yaml >/dev/null
  clickrank export /data/demo/demo.yaml --to /data/bundle'

inside score '
  test "$(id -u)" = 1000
  python -c "import importlib.util as u; assert not u.find_spec(\"torch\")"
  head -n 101 /data/demo/synthetic.csv >rows.csv
  clickrank predict /data/bundle rows.csv --to scores.csv
  test "$(wc -l <scores.csv)" = 101
  clickrank serve /data/bundle --port 8000 &
  python -c "import csv, json; print(json.dumps({\"rows\": list(csv.DictReader(open(\"rows.csv\")))}))" >rows.json
  wget --quiet --retry-connrefused --waitretry 1 --tries 120 --post-file rows.json \
    --header "Content-Type: application/json" --output-document answer.json \
    http://127.0.0.1:8000/predict
  kill $!
  wait $!
  grep -q probabilit answer.json'

# The CUDA image takes several GB and cannot run here, so only its requirements are checked.
python3 -m venv "$work/resolver"
"$work/resolver/bin/pip" install --quiet uv
"$work/resolver/bin/uv" pip compile --quiet --python-version 3.11 \
  --python-platform x86_64-manylinux_2_28 --extra cuda --constraints constraints.txt \
  pyproject.toml | grep -E '^(torch|torchrec|fbgemm-gpu)=='
echo "The CPU and scoring images work, and the cuda extra resolves."
