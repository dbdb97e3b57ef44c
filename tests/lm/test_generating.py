from collections import Counter

import numpy as np
import pytest
from language_rig import CPU, Reference, generate
from pytest import approx
from runs import ONE_CORE, nnlm, train

from nnlm import load

pytestmark = pytest.mark.usefixtures("project")


def test_the_seed_fixes_the_text(trained):
    first = generate("--seed=1", "-n", 20)
    assert len(first) == 20
    assert first == generate("--seed=1", "-n", 20) == list(load("run", **CPU).generate(20, seed=1))
    assert first != generate("--seed=2", "-n", 20)


def test_temperature_zero_goes_on_from_the_prompt_with_the_likeliest_words(trained):
    reference, words = Reference(), ["zebra", "a"]
    while words[-1] != "</s>":
        words.append(reference.words[reference.logits(words)[-1].argmax()])
    assert len(words) > 4
    result = nnlm("generate", "run", "-n2", "--prompt=<s> zebra  a", "--temperature=0", *ONE_CORE)
    assert result.stdout.splitlines() == [" ".join(words[:-1])] * 2
    assert "prompt as <unk>: zebra" in result.stderr
    assert generate("-n1", "--prompt=zebra a", "--top-k=1", "--max-tokens=1") == [" ".join(words[:3])]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, None, 1), (3, None, 1), (1, 2, 1), (1, None, 0.8), (3, 4, 0.7)]
)
def test_samples_follow_the_distribution(trained, temperature, top_k, top_p):
    reference, draws = Reference(), 600
    weights = np.exp(reference.logits(["a"])[-1] / temperature)
    ranked, kept = sorted(zip(weights, reference.words, strict=True), reverse=True)[:top_k], {}
    for weight, word in ranked:
        if sum(kept.values()) < top_p * sum(each for each, _ in ranked):
            kept["a" if word == "</s>" else f"a {word}"] = weight
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    found = Counter(load("run", **CPU).generate(draws, prompt="a", seed=0, max_tokens=1, **options))
    assert found.keys() <= kept.keys()
    for sentence, weight in kept.items():
        p = weight / sum(kept.values())
        assert found[sentence] == approx(draws * p, abs=1 + 3.5 * np.sqrt(draws * p * (1 - p)))


def test_a_streamed_model_remembers_the_sentence_before(project):
    for split in "train", "valid":
        (project / f"{split}.txt").write_text("a b\nc\n" * 400)
    train(mode="streamed", epochs=3)
    assert sorted(generate("-n4", "--temperature=0")) == ["a b", "a b", "c", "c"]
