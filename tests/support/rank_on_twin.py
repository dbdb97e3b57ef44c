"""`nnlm`, with the host twin as each rank's GPU."""

from cuda_twin import TwinDriver

import nnlm.backend.cuda
from nnlm.cli.main import main

nnlm.backend.cuda.Driver = lambda *_: TwinDriver()
main()
