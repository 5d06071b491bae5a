"""This script runs the DeepSpeed example without DeepSpeed's compiled operations.

On a CPU, DeepSpeed would first spend a minute compiling a faster all-reduce for inference. With no
operation listed as compatible it uses gloo, as it does on other systems than Linux.
"""

import runpy
import sys
from pathlib import Path

import deepspeed.ops

examples = Path(__file__).parents[2] / "examples"
deepspeed.ops.__compatible_ops__ = {}
sys.path.insert(0, str(examples))
runpy.run_path(str(examples / "train_deepspeed.py"), run_name="__main__")
