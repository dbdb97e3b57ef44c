#!/usr/bin/env bash
# Adapt a model of novels to 50,000 words of news, and compare it with a model of the news alone and with n-grams.
# DATA_FOLDER holds novels/novels.{train,valid}.txt.xz and ptb/ptb.{train,valid,test}.txt.
# $LM may name the model of configs/novels.yaml, if it is trained already.
# Stages: 0 train on the novels, 1 adapt, 2 train on the news alone, 3 make the n-grams, 4 evaluate.
set -euo pipefail
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/adapt
novels=$data/novels/novels.train.txt.xz
general=${LM:-$out/novels}
news=(--set "data.train=$out/news.txt" --set "data.valid=$data/ptb/ptb.valid.txt")
mkdir -p "$out"

if [ "$stage" -le 0 ] && [ -z "${LM:-}" ]; then
  train "$root/configs/novels.yaml" --output "$general" \
    --set "data.train=$novels" --set "data.valid=$data/novels/novels.valid.txt.xz"
fi

if [ "$stage" -le 1 ]; then
  awk '{ words += NF } words > 50000 { exit } { print }' "$data/ptb/ptb.train.txt" >"$out/news.txt"
  train "$here/adapted.yaml" --output "$out/adapted" --set "init_from=$general" "${news[@]}"
fi

# Perplexities can be compared only over one vocabulary, so the others get the adapted model's.
"$python" -c 'import sys, nnlm; print(*nnlm.load(sys.argv[1]).vocabulary, sep="\n")' "$out/adapted" >"$out/words.txt"

if [ "$stage" -le 2 ]; then
  train "$here/alone.yaml" --output "$out/alone" --set "data.vocabulary.file=$out/words.txt" "${news[@]}"
fi

if [ "$stage" -le 3 ]; then
  nnlm ngram "$novels" --like "$out/adapted" -o "$out/novels.arpa" >&2
  nnlm ngram "$out/news.txt" --like "$out/adapted" -o "$out/news.arpa" >&2
fi

texts=("$data/ptb/ptb.valid.txt" "$data/ptb/ptb.test.txt")
echo "== adapted, on the text that it learned from"
nnlm eval "$out/adapted" "$out/news.txt"
for name in adapted alone; do
  echo "== $name"
  for text in "${texts[@]}"; do nnlm eval "$out/$name" "$text"; done
done
echo "== n-grams"
for text in "${texts[@]}"; do
  nnlm eval "$out/novels.arpa" "$text" --ngram "$out/news.arpa" --ngram-fit "${texts[0]}"
done
