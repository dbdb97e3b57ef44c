"""Score n-best lists with a Hugging Face causal language model, as one more cost for `nnlm rescore`.

Usage: outside_scores.py MODEL LISTS LISTS/NAME_cost
"""

import sys
import time
from itertools import groupby
from pathlib import Path

from nnlm.formats.kaldi_tables import find_table, read_table

try:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ImportError as error:
    sys.exit(f"{error}; run: {sys.executable} -m pip install torch transformers")


def as_written(words):
    """Such models have read mostly ordinary text."""
    text = " ".join("I" + word[1:] if word.split("'")[0] == "i" else word for word in map(str.lower, words))
    return text[:1].upper() + text[1:] + "."


def costs(model, start, sentences):
    """Hypotheses share most of their tokens, so they go in as one tree, where a token sees its ancestors."""
    nodes, paths = {(): 0}, []
    for tokens in sentences:
        paths.append([nodes.setdefault(tuple(tokens[:count]), len(nodes)) for count in range(len(tokens))])
    mask = torch.full((len(nodes), len(nodes)), -torch.inf, dtype=model.dtype)
    for path in map(torch.tensor, paths):
        later, earlier = torch.tril_indices(len(path), len(path))
        mask[path[later], path[earlier]] = 0
    logits = model(
        input_ids=torch.tensor([[prefix[-1] if prefix else start for prefix in nodes]]),
        position_ids=torch.tensor([[len(prefix) for prefix in nodes]]),
        attention_mask=mask[None, None],
    ).logits
    log_probs = logits[0].log_softmax(-1)
    return [-log_probs[path, tokens].sum().item() for path, tokens in zip(paths, sentences, strict=True)]


def main(name, lists, output):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).eval()
    rows = [[entry.key, *entry.words()] for entry in read_table(find_table(lists, "text") or lists / "text")]
    started, lines = time.monotonic(), []
    with torch.inference_mode():
        for _, group in groupby(rows, lambda row: row[0].rpartition("-")[0]):
            keys, texts = zip(*((key, as_written(words)) for key, *words in group), strict=True)
            found = costs(model, tokenizer.bos_token_id, tokenizer(list(texts)).input_ids)
            lines += [f"{key} {cost:.4f}\n" for key, cost in zip(keys, found, strict=True)]
    output.write_text("".join(lines), "utf-8")
    print(f"{name} scored {len(rows):,} hypotheses in {time.monotonic() - started:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
