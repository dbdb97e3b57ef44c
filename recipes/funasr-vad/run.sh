#!/usr/bin/env bash
# Convert FunASR's FSMN-VAD, fine-tune it, and write it back as the folder funasr/, which FunASR loads.
# --model is the folder of funasr/fsmn-vad or funasr/fsmn-vad-onnx; by default, DATA_FOLDER/funasr-vad.
# DATA_FOLDER holds your recordings in train/, valid/ and perhaps test/, and their speech in train.regions and so on.
# Regions may also end in .txt, .csv, .tsv, .rttm, .ctm, .stm or .uem, or lie in a folder such as train.regions/.
# Any recordings in noise/ and music/ are mixed into training.
# Without train/, it makes an example from the DATA_FOLDER of recipes/fireredvad/run.sh.
# Stages: 0 make the example, 1 convert, 2 prepare, 3 fine-tune, 4 compare with the original, 5 write back.
set -euo pipefail
extras=(export speech)
model=funasr-vad
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/funasr-vad
if [ -d "$data/$model" ]; then model=$data/$model; fi

fail() {
  echo "Error: $1" >&2
  exit 2
}

# Sets $regions to the files of one split.
find_regions() {
  regions=()
  for file in "$own/$1".{regions,txt,csv,tsv,rttm,ctm,stm,uem} "$own/$1.regions"/*; do
    if [ -f "$file" ]; then regions+=("$file"); fi
  done
  [ ${#regions[@]} -gt 0 ] || fail "$own has no regions for $1/; put them in $1.regions or $1.rttm"
}

# The example's regions are model-labelled: they are what FireRedVAD finds before noise is added.
make_example() {
  local firered=$root/recipes/fireredvad
  rm -rf "${own:?}" # files of another split would leak into this one
  mkdir -p "$own"
  for archive in read-speech noise; do tar -xf "$data/$archive.tar" -C "$out"; done
  "$python" "$firered/make_data.py" "$out/read-speech" "$out/noise" "$own" --utterances 24 --pause 4
  "$python" "$firered/convert.py" "$data/fireredvad/fireredvad_vad.onnx" "$data/fireredvad/cmvn.ark" \
    "$firered/offline.yaml" "$own/labeller.h5"
  for split in train valid test; do
    nnlm detect "$own/labeller.h5" "$own/clean/$split" -o "$own/$split.regions"
  done
}

[ -d "$model" ] || fail "$model is not a folder; give that of funasr/fsmn-vad as --model"
if [ -d "$data/train" ]; then
  own=$data
  [ -d "$own/valid" ] || fail "$own has no valid/; hold out some recordings there, best those of other speakers"
  recordings=("$own/train" "$own/valid")
  if [ -d "$own/test" ]; then recordings+=("$own/test"); fi
else
  own=$out/example
  [ -f "$data/read-speech.tar" ] || fail "$data has neither train/ nor the example's read-speech.tar"
  recordings=("$own/clean/train" "$own"/{noisy,clean}/valid "$own"/{noisy,clean}/test)
  if [ "$stage" -le 0 ]; then make_example; fi
fi
for folder in "${recordings[@]}"; do find_regions "$(basename "$folder")"; done

if [ "$stage" -le 1 ]; then
  "$python" "$here/convert.py" to-nnlm "$model" "${recordings[0]}" "$out"
fi

if [ "$stage" -le 2 ]; then
  find_regions train
  nnlm prepare audio "${recordings[0]}" --like "$out/two-classes.h5" "${regions[@]/#/--regions=}" --keep-audio \
    -o "$out/train.h5" >&2
  find_regions valid
  nnlm prepare audio "${recordings[1]}" --like "$out/two-classes.h5" "${regions[@]/#/--regions=}" \
    -o "$out/valid.h5" >&2
  for split in train valid; do "$python" "$here/convert.py" check-labels "$out/$split.h5"; done
fi

if [ "$stage" -le 3 ]; then
  settings=("init_from=$out/two-classes.h5" "data.train=$out/train.h5" "data.valid=$out/valid.h5")
  for kind in noise music; do
    if [ -d "$own/$kind" ]; then
      settings+=("data.augment.$kind.path=$own/$kind" "data.augment.$kind.snr=[-10, 15]")
    fi
  done
  train "$here/finetune.yaml" --output "$out/tuned" "${settings[@]/#/--set=}"
fi

if [ "$stage" -le 4 ]; then
  for folder in "${recordings[@]:1}"; do
    find_regions "$(basename "$folder")"
    "$python" "$here/compare.py" "$out/original.h5" "$out/tuned" "$folder" "${regions[@]}"
  done
fi

"$python" "$here/convert.py" to-funasr "$out/tuned" "$model" "${recordings[1]}" "$out/funasr"
