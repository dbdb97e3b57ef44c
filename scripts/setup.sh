#!/usr/bin/env bash
# Install this checkout, with the extras named as arguments, into .venv. It does nothing if they are there.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/pip ]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nnlm needs Python 3.11 or later; set PYTHON")'
  "$python" -m venv .venv
fi

install() {
  # KenLM is built from source, on the Pythons where that works.
  # Python compiles the few modules that are used when it imports them.
  CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-2} .venv/bin/pip install --quiet --no-compile "$@"
}

for extra in "" "$@"; do
  stamp=.venv/installed-${extra:-nnlm}
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "installing nnlm${extra:+[$extra]} into .venv" >&2
    if [ "$extra" = test ]; then # the two slowest, side by side
      install --no-deps "$(grep -o 'kenlm>=[^"]*' pyproject.toml)" &
      install "$(grep -o 'torch==[0-9.]*' pyproject.toml)"
      wait $!
    fi
    if ! install --editable ".${extra:+[$extra]}"; then
      echo "nnlm is tested on Python 3.11 to 3.14, and .venv has $(.venv/bin/python --version)." \
        "For another one, delete .venv and set PYTHON." >&2
      exit 1
    fi
    cp pyproject.toml "$stamp"
  fi
done
