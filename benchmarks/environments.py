"""Each peer in a virtual environment of its own, under `.tools/`."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
# Lists of requirements, installed in turn. The TorchRec, Ray Data and Polars baselines use ours.
PEERS = {
    "deepctr": [[TORCH, "deepctr-torch==0.3.0", "pandas", "requests"]],
    "rechub": [[TORCH, "torch-rechub==0.9.0"]],
    "fuxictr": [[TORCH, "fuxictr==2.3.10", "polars<2", "pandas<3"]],
    "tabular": [["lightgbm==4.*", "catboost==1.2.*", "scikit-learn", "pandas", "pyarrow"]],
    "vw": [["vowpalwabbit==9.11.*"]],
    "xlearn": [
        ["setuptools", "wheel", "numpy<2", "scipy"],
        ["--no-build-isolation", "xlearn==0.40a1"],
    ],
    # Petastorm wants an older setuptools than torch does, so it comes second.
    "petastorm": [[TORCH], ["petastorm==0.13.1", "pyarrow<15", "numpy<2", "pandas<3", "pyspark<4"]],
}


def is_built(peer):
    stamp = ROOT / ".tools" / peer / "installed"
    return stamp.exists() and stamp.read_text() == str(PEERS[peer])


def python_of(peer):
    """Builds the environment if need be."""
    if peer not in PEERS:
        return Path(sys.executable)
    folder = ROOT / ".tools" / peer
    if not is_built(peer):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for requirements in PEERS[peer]:
            subprocess.run([folder / "bin/pip", "install", "-q", *requirements], check=True)
        (folder / "installed").write_text(str(PEERS[peer]))
    return folder / "bin/python"


if __name__ == "__main__":
    python_of(sys.argv[1])
