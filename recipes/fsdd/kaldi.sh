#!/usr/bin/env bash
# Strings of spoken digits through Kaldi's decoder, from a hybrid DFSMN with and without subsampling.
# DATA_FOLDER is as for run.sh. Kaldi's and OpenFst's programs must be on the PATH.
# Stages: 0 prepare, 1 align with a monophone GMM, 2 make the graph, 3 train, 4 decode.
set -euo pipefail
extras=(speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
command -v latgen-faster-mapped >/dev/null || { echo "Kaldi is not on the PATH" >&2 && exit 2; }

recipe=$root/recipes/fsdd
data=$(cd "$data" && pwd)
mkdir -p "$out/kaldi"
cd "$out/kaldi"
exec 3>&2 2>>log # Kaldi says a lot
trap 'tail log >&3' ERR

numbered() { awk '{print $1, NR - 1}'; }
word_ids() { awk 'NR == FNR {id[$1] = $2; next} {for (i = 2; i <= NF; i++) $i = id[$i]; print}' words.txt "$1"; }
as_fst() { fstcompile --isymbols="$1" --osymbols=words.txt | fstarcsort --sort_type=olabel; }

write_topology() { # three states a phone, left to right
  echo "<Topology> <TopologyEntry> <ForPhones> $(awk '$2 {print $2}' phones.txt | xargs) </ForPhones>"
  for state in 0 1 2; do
    echo "<State> $state <PdfClass> $state <Transition> $state 0.75 <Transition> $((state + 1)) 0.25 </State>"
  done
  echo "<State> 3 </State> </TopologyEntry> </Topology>"
}

write_lexicon() { # a loop over the digits and silence; no digit's phones begin another's
  awk '{
    from = 0
    for (i = 2; i <= NF; i++) {
      to = i == NF ? 0 : ++states
      print from, to, $i, i == 2 ? $1 : "<eps>"
      from = to
    }
  } END {print 0, 0, "SIL", "<eps>"; print 0}' "$recipe/lexicon.txt"
}

if [ "$stage" -le 0 ]; then
  recordings=$data/recordings
  if [ ! -d "$recordings" ]; then
    tar -xzf "$data/recordings.tar.gz"
    recordings=recordings
  fi
  "$python" "$recipe/make_lists.py" "$recordings" data
  { echo "<eps>" && cut -d' ' -f1 "$recipe/lexicon.txt"; } | numbered >words.txt
  { echo "<eps>" && echo SIL && cut -d' ' -f2- "$recipe/lexicon.txt" | tr ' ' '\n' | sort -u; } | numbered >phones.txt
  write_topology >topology
  write_lexicon | as_fst phones.txt >L.fst
  for part in train strings-train strings-valid; do
    compute-mfcc-feats --sample-frequency=8000 --dither=0 "scp:data/$part/wav.scp" ark:- |
      add-deltas ark:- "ark:$part.mfcc"
    word_ids "data/$part/text" >"$part.int"
  done
fi

if [ "$stage" -le 1 ]; then # the GMM learns from the single digits, and aligns the strings
  gmm-init-mono --train-feats=ark:train.mfcc topology 39 final.mdl tree
  compile-train-graphs tree final.mdl L.fst ark:train.int ark:graphs
  align-equal-compiled ark:graphs ark:train.mfcc ark:train.ali
  scales=(--transition-scale=1 --acoustic-scale=0.1 --self-loop-scale=0.1 --beam=10 --retry-beam=100)
  for pass in $(seq 12); do
    gmm-acc-stats-ali final.mdl ark:train.mfcc ark:train.ali statistics
    gmm-est --mix-up=$((30 * pass + 30)) final.mdl statistics final.mdl
    gmm-align-compiled "${scales[@]}" final.mdl ark:graphs ark:train.mfcc ark:train.ali
  done
  classes=$(gmm-info final.mdl | awk '/number of pdfs/ {print $NF}')
  for part in strings-train strings-valid; do
    gmm-align "${scales[@]}" tree final.mdl L.fst "ark:$part.mfcc" "ark:$part.int" ark:- |
      ali-to-pdf final.mdl ark:- "ark:$part.pdfs"
    nnlm prepare audio "data/$part" --alignments "$part.pdfs" --classes "$classes" --skip-bad -o "$part.h5" >&3
  done
fi

if [ "$stage" -le 2 ]; then # any string of digits, all equally likely
  awk '$2 {print 0, 0, $1, $1, log(10)} END {print 0}' words.txt | as_fst words.txt >G.fst
  fsttablecompose L.fst G.fst | fstdeterminizestar --use-log=true |
    fstcomposecontext --context-size=1 --central-position=0 ilabels | fstarcsort >CLG.fst
  make-h-transducer ilabels tree final.mdl | fsttablecompose - CLG.fst | fstdeterminizestar --use-log=true |
    fstminimizeencoded | add-self-loops --self-loop-scale=0.1 --reorder=true final.mdl >HCLG.fst
fi

decode() { # as docs/reference/prediction.md prints it
  nnlm predict exp/hybrid data/test --input-rate -o ark:- |
    latgen-faster-mapped --acoustic-scale=0.1 final.mdl HCLG.fst ark:- ark:lattices.ark ark,t:words.int
}

for subsample in 3 1; do
  folder=subsample-$subsample
  [ "$stage" -gt 3 ] || train "$recipe/hybrid.yaml" --output "$folder/exp/hybrid" --set "data.subsample=$subsample" \
    --set data.train=strings-train.h5 --set data.valid=strings-valid.h5 >&3 2>&3
  mkdir -p "$folder/data"
  ln -sf ../final.mdl ../HCLG.fst "$folder"
  for part in valid test; do
    ln -sfn "../../data/strings-$part" "$folder/data/test"
    (cd "$folder" && decode)
    word_ids "data/strings-$part/text" >references.int
    echo "subsample $subsample, $part: $(compute-wer --text ark:references.int "ark:$folder/words.int" | grep WER)"
  done
done
