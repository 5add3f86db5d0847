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
    "fuxictr": [[TORCH, "fuxictr==2.3.10"]],
    "vw": [["vowpalwabbit==9.11.*"]],
    "xlearn": [
        ["setuptools", "wheel", "numpy<2", "scipy"],
        ["--no-build-isolation", "xlearn==0.40a1"],
    ],
    "petastorm": [[TORCH, "petastorm==0.13.1", "pyarrow<15", "numpy<2", "pandas<3"]],
}


def python_of(peer):
    """Builds the environment if need be."""
    if peer not in PEERS:
        return Path(sys.executable)
    folder = ROOT / ".tools" / peer
    python, stamp = folder / "bin/python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != str(PEERS[peer]):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for requirements in PEERS[peer]:
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "--no-compile", *requirements], check=True
            )
        stamp.write_text(str(PEERS[peer]))
    return python
