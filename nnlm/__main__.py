"""The `nnlm` process. What is set here would not suit a program that only imports nnlm."""

import atexit
import gc
import os


def main() -> None:
    # These shorten a command's start and end.
    gc.set_threshold(50_000)  # imports make many objects, and no garbage
    atexit.register(gc.freeze)  # nor need they be collected at the end
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # the search reads every package's metadata

    from nnlm.cli.main import main as command

    command()


if __name__ == "__main__":
    main()
