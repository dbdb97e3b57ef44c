"""A compiler's process: it reads a `Function` as a line of JSON, and answers with its object code."""

import gc
import json
import os
import signal
import sys
import traceback


def main() -> None:
    # A scheduler warns every process of a job. The program saves and stops, and may need a kernel for that.
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(200_000)  # Numba makes objects by the million, and collecting them often is slow
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the compiler prints is no answer
    for line in sys.stdin:
        try:
            from nnlm.compiler.codegen import object_code

            answer = {"code": object_code(*json.loads(line)).hex()}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # taking LLVM down takes long


if __name__ == "__main__":
    main()
