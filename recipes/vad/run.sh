#!/usr/bin/env bash
# Train the packaged voice activity detector, and measure it on other speakers, languages, noise and music.
# DATA_FOLDER holds fireredvad/, read-speech.tar and noise.tar, as for recipes/fireredvad/run.sh, and what these
# recipes take: an4.tar, fsdd/recordings.tar.gz, librispeech-ctc/audio.tar and wakewords.tar. Debian's packages of
# speech and music (1.8 GB) are fetched into its debian/. With funasr-vad/ in it, that model labels the held-out
# sets too. First: pip install --no-deps tinysoundfont silero-vad. The second is only to compare with.
# The result is vad.h5, which nnlm ships as nnlm/builtin/vad.h5.
# Stages: 0 make the audio, 1 label, 2 train, 3 evaluate.
set -euo pipefail
extras=(export speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/vad
own=$out/data

prepare() {
  nnlm prepare audio "$@" --mel-bins 64 --frame-length 32 --frame-shift 32 >&2
}

if [ "$stage" -le 0 ]; then
  rm -rf "${own:?}" # files of another split would leak into this one
  "$python" "$here/make_data.py" "$data" "$out/unpacked" "$own"
fi

# The regions are model-labelled: they are what other detectors find before noise is added.
if [ "$stage" -le 1 ]; then
  "$python" "$root/recipes/fireredvad/convert.py" "$data/fireredvad/fireredvad_vad.onnx" \
    "$data/fireredvad/cmvn.ark" "$root/recipes/fireredvad/offline.yaml" "$out/teacher.h5"
  for split in train valid test; do
    nnlm detect "$out/teacher.h5" "$own/$split/speech" -o "$own/$split/fireredvad.regions"
  done
  if [ -d "$data/funasr-vad" ]; then
    mkdir -p "$out/funasr"
    "$python" "$root/recipes/funasr-vad/convert.py" to-nnlm "$data/funasr-vad" "$own/valid/speech" "$out/funasr"
    for split in valid test; do
      nnlm detect "$out/funasr/original.h5" "$own/$split/speech" --merge-labels speech \
        -o "$own/$split/funasr.regions"
    done
  fi
  for kind in noise music; do
    basename -s .wav "$own/train/$kind"/*.wav | sed 's/$/ 0 0 <none>/' >"$own/$kind.regions"
    prepare "$own/train/$kind" --regions "$own/$kind.regions" --keep-audio -o "$own/$kind.h5"
  done
  prepare "$own/train/speech" --regions "$own/train/fireredvad.regions" --allow-unmarked --keep-audio \
    -o "$own/speech.h5"
  prepare "$own"/valid/{noisy,noise,music} --regions "$own/valid/fireredvad.regions" --allow-unmarked \
    -o "$own/valid.h5"
fi

if [ "$stage" -le 2 ]; then
  cp "$here/dfsmn.yaml" "$out" # its paths lead from there
  train "$out/dfsmn.yaml" --output "$out/dfsmn" --threads 1 # which leaves a core for augmentation
  "$python" -c 'import sys, nnlm; nnlm.load(sys.argv[1]).save(sys.argv[2])' "$out/dfsmn" "$out/vad.h5"
fi

for condition in speech noisy; do
  echo "== $condition"
  nnlm detect "$out/vad.h5" "$own/test/$condition" --references "$own/test/fireredvad.regions" \
    --allow-unmarked -o "$out/$condition.regions"
done
if "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("silero_vad"))'; then
  "$python" "$here/compare.py" "$out/vad.h5" "$own/test"
fi
