#!/usr/bin/env bash
# Install nnlm in new environments, and check that every command there gives the results that it gives in .venv.
# Usage: scripts/check_install.sh [newest] [git_url] [lowest] [aarch64]     (by default, all)
# Pythons come from conda-forge, through micromamba. The last stage also needs qemu-aarch64-static.
set -euo pipefail
cd "$(dirname "$0")/.."

oldest_python=3.11
newest_python=3.14 # h5py and onnxruntime have no wheels for 3.15
extras=export,mpi,ngram,openwakeword,plot,speech,subwords

stages=("$@")
[ $# -gt 0 ] || stages=(newest git_url lowest aarch64)
needed=(micromamba)
for stage in "${stages[@]}"; do
  case $stage in
    newest | git_url | lowest) ;;
    aarch64) needed+=(qemu-aarch64-static) ;;
    *) sed -n '2,4s/^# //p' "$0" >&2 && exit 2 ;;
  esac
done
for program in "${needed[@]}"; do
  command -v "$program" >/dev/null || { echo "this needs $program on the PATH" >&2 && exit 2; }
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
scripts/setup.sh test
.venv/bin/hatchling build --target wheel --directory "$work"
wheel=$(echo "$work"/nnlm-*.whl)

create() { micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"; }
install() { "$prefix/bin/python" -m pip install --quiet --no-compile "$@"; }
compare() { NNLM_BIN=$prefix/bin .venv/bin/pytest -p no:cacheprovider tests/system/installed.py "$@"; }
uv() { # pip can choose neither the lowest versions nor another processor's dependencies
  [ -d "$work/uv" ] || .venv/bin/pip install --quiet --target "$work/uv" uv
  "$work/uv/bin/uv" "$@"
}

try_without_extras() (
  cd "$prefix"
  bin/nnlm init "a demo"
  bin/nnlm info "a demo/config.yaml" >/dev/null
  if bin/nnlm prepare text "a demo/test.txt" --units sentencepiece --vocab-size 200 -o x.h5 2>message; then exit 1; fi
  grep -F "pip install 'nnlm[subwords]'" message
  compgen -G 'lib/*/site-packages/nnlm/backend/cuda/*.cu' >/dev/null
)

newest() {
  create "python=$newest_python" pip
  install "$wheel"
  try_without_extras
  install "nnlm[$extras]" mpich # by name, as nnlm's messages advise
  compare -k 'not vector_code'
}

git_url() { # the last commit, on the last Python that KenLM compiles on
  create python=3.12 pip
  install "nnlm @ git+file://localhost$(git rev-parse --path-format=absolute --git-common-dir)@$(git rev-parse HEAD)"
  try_without_extras
  install "nnlm[$extras]" mpich
  compare
}

lowest() {
  create "python=$oldest_python" pip
  uv pip install --python "$prefix/bin/python" --resolution lowest-direct --requirements pyproject.toml --extra "$extras"
  install --no-deps "$wheel" mpich
  compare
}

aarch64() {
  create --platform linux-aarch64 "python=$oldest_python" sysroot_linux-aarch64=2.28
  uv pip install --quiet --python .venv/bin/python --python-version "$oldest_python" --python-platform aarch64-manylinux_2_28 \
    --target "$prefix/lib/python$oldest_python/site-packages" "${wheel}[export,plot,speech,subwords]"
  # onnxruntime crashes on the host's /proc/cpuinfo, and qemu looks for each file under this root first.
  local root=$prefix/aarch64-conda-linux-gnu/sysroot
  mkdir -p "$root/proc"
  for ((core = 0; core < $(nproc --all); core++)); do
    printf 'processor\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n\n' "$core"
  done >"$root/proc/cpuinfo"
  # With -0, Python takes the wrapper for itself, and so starts the compiler's processes through it.
  rm "$prefix/bin/python"
  cat >"$prefix/bin/python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -E "LD_LIBRARY_PATH=$prefix/lib" -L "$root" -0 "\$0" "\$0$oldest_python" "\$@"
END
  cat >"$prefix/bin/nnlm" <<END
#!/bin/sh
exec "$prefix/bin/python" -m nnlm "\$@"
END
  chmod +x "$prefix/bin/python" "$prefix/bin/nnlm"
  # MPI would need more than Python emulated, and pyopen-wakeword a newer glibc.
  compare -k 'not ranks and not openwakeword'
}

for stage in "${stages[@]}"; do
  prefix=$work/$stage
  "$stage"
  rm -rf "$prefix"
  echo "$stage: the install works"
done
