"""A recognizer's own files name its symbols, its frames and its n-gram."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from language_rig import arpa
from runs import ONE_CORE, nnlm, refusal

import nnlm as api
from nnlm.data.speech.recognizer_files import read_tokens, stated_frame_shift

pytestmark = pytest.mark.usefixtures("project")

SYMBOLS = ["<pad>", "<unk>", "|", "a", "b", "c"]
DECODE = ["decode", "--tokens=model", "scores.npz", *ONE_CORE]
SCORES = np.log(np.array([[0, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0.49, 0.51]]) + 1e-9)
WAV2VEC2 = {"conv_stride": [5, 2, 2, 2, 2, 2, 2]}


def save(**files):
    Path("model").mkdir(exist_ok=True)
    for name, content in files.items():
        Path(f"model/{name}.json").write_text(json.dumps(content))


@pytest.fixture
def folder():
    """The files of `Wav2Vec2ProcessorWithLM.save_pretrained`, and the model's config."""
    save(
        vocab={symbol: column for column, symbol in enumerate(SYMBOLS)},
        alphabet={"labels": ["", "\u2047", " ", *"abc"], "is_bpe": False},
        config=WAV2VEC2 | {"add_adapter": True, "adapter_stride": 2, "num_adapter_layers": 1},
        processor_config={"feature_extractor": {"sampling_rate": 16000}},
    )
    Path("model/language_model").mkdir()
    Path("model/language_model/lm.arpa").write_text(arpa(), "utf-8")
    Path("model/language_model/unigrams.txt").write_text("a\nb\n")
    Path("model/language_model/attrs.json").write_text('{"alpha": 0.5, "beta": 1.5}')
    np.savez("scores.npz", u=SCORES)


def test_a_folder_gives_the_symbols_the_ngram_and_the_frames(folder):
    result = nnlm(*DECODE)
    assert result.stdout == "u a b\n" and "model/language_model/lm.arpa" in result.stderr
    assert nnlm(*DECODE, "--no-folder-ngram").stdout == "u a c\n"
    assert nnlm(*DECODE, "--ctm=-").stdout.splitlines()[1].startswith("u 1 0.080 0.040 b")
    assert api.Decoder("model", context=True).decode(SCORES).text == "a b"
    assert api.Decoder("model/vocab.json").decode(SCORES).text == "a c"

    Path("model/alphabet.json").unlink()
    Path("model/language_model/lm.arpa").rename("other.arpa")
    assert "holds no n-gram" in refusal(*DECODE)
    assert nnlm(*DECODE, "--ngram=other.arpa").stdout == "u a b\n"
    shutil.copy(Path(__file__).parents[1] / "formats/bigram.klm", "model/language_model/2gram.bin")
    assert api.Decoder("model").decode(SCORES).text == "a b"
    shutil.copy("other.arpa", "model/language_model")
    assert "may each be the n-gram" in refusal(*DECODE)


@pytest.mark.parametrize("name", ["vocab.json", "language_model/unigrams.txt", "language_model/lm.arpa"])
def test_no_output_replaces_a_file_of_the_folder(folder, name):
    Path("link").symlink_to(f"model/{name}")
    before = Path("link").read_bytes()
    assert "also an input" in refusal(*DECODE, "--no-folder-ngram", "-o", "link")
    assert Path("link").read_bytes() == before


@pytest.mark.parametrize(
    ("config", "features", "shift"),
    [
        (WAV2VEC2, {"sampling_rate": 8000}, 40),
        ({"model_type": "wav2vec2-bert"}, {"sampling_rate": 16000, "stride": 2}, 20),
        (
            {"model_type": "parakeet_ctc", "encoder_config": {"subsampling_factor": 8}},
            {"sampling_rate": 16000, "hop_length": 160},
            80,
        ),
        (WAV2VEC2, {"sampling_rate": 0}, None),
        ([], {}, None),
    ],
)
def test_the_configs_tell_the_frame_shift(config, features, shift):
    save(config=config, preprocessor_config=features)
    assert stated_frame_shift(Path("model")) == stated_frame_shift(Path("model/vocab.json")) == shift


@pytest.mark.parametrize("listed", [{"b": 1, "▁a": 0}, [["▁a", -1.0], ["b", -2.0]]])
def test_a_tokenizer_lists_its_pieces_and_added_tokens(listed):
    save(tokenizer={"model": {"vocab": listed}, "added_tokens": [{"id": 2, "content": "<pad>"}]})
    save(tokens=["▁a", "b", "<pad>"])
    for name in "model", "model/tokenizer.json", "model/tokens.json":
        assert read_tokens(Path(name)).symbols == ["▁a", "b", "<pad>"]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepieces_files_have_no_blank_unless_it_is_said_to_follow(kind):
    save()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ab abba b aab"] * 9),
        model_prefix="model/pieces",
        model_type=kind,
        vocab_size=8,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor("model/pieces.model")
    columns = [column for piece in pieces.encode("baab ab") for column in (piece, len(pieces))]
    scores = 9 * np.eye(len(pieces) + 1)[columns]
    for name in "model", "model/pieces.vocab":
        with pytest.raises(api.InputError, match="after-last"):
            api.Decoder(name)
        assert api.Decoder(name, blank="after-last").decode(scores).text == "baab ab"
    save(config={"pad_token_id": len(pieces)})
    assert api.Decoder("model").decode(scores).text == "baab ab"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", "a\n", "lists no symbols"),
        ("pieces.model", "version https\noid sha256\n", "not a SentencePiece model"),
        ("tokenizer.json", '{"model": {"vocab": [1]}}', "an id from 0 up"),
        ("alphabet.json", '{"labels": [1]}', "an id from 0 up"),
    ],
)
def test_a_bad_folder_is_named(name, content, cause):
    save()
    Path("model", name).write_text(content)
    with pytest.raises(api.InputError, match=cause):
        api.Decoder("model")
