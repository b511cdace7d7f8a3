import argparse
from pathlib import Path

import toy

parser = argparse.ArgumentParser()
parser.add_argument("--load-dir", type=Path)
parser.add_argument("--save-dir")
parser.add_argument("--target-tensor-parallel-size", type=int, dest="tp")
parser.add_argument("--target-pipeline-parallel-size", type=int, dest="pp")
options, _ = parser.parse_known_args()
weight = float((options.load_dir / "model.safetensors").read_text())
toy.save(options.save_dir, 1, options.tp, options.pp, weight)
