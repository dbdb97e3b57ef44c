"""`nnlm`, with the host twin as each rank's GPU."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from cuda_twin import TwinDriver

import nnlm.backend.cuda
from nnlm.cli.main import main

nnlm.backend.cuda.Driver = lambda *_: TwinDriver()
main()
