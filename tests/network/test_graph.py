"""From settings to a graph: names, wiring, sizes, and the message for each mistake."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from case_data import schema
from cases import model

from nnlm.config.load import load_config
from nnlm.config.model import ModelSettings
from nnlm.errors import InputError
from nnlm.network.graph import Graph
from nnlm.network.parameters import initial_values

E, OUT = "name: e, type: embedding, size: 4", "type: softmax"
LINEAR = "type: linear, size: 4"


def graph(*layers):
    return Graph(model(*layers), schema())


def graph_of(text):
    return Graph(ModelSettings.model_validate(yaml.safe_load(text)), schema())


def wiring(compiled):
    return {name: " ".join(map(str, node.sources)) for name, node in compiled.nodes.items()}


def test_unnamed_layers_are_numbered_around_the_names_taken():
    assert wiring(graph("type: embedding, size: 4", LINEAR, f"name: linear1, {LINEAR}", LINEAR, OUT)) == {
        "embedding1": "tokens",
        "linear2": "embedding1",
        "linear1": "linear2",
        "linear3": "linear1",
        "output": "linear3",
    }


def test_repeats_are_chained_and_their_name_means_the_last():
    assert wiring(graph(E, "name: b, block: gate, repeat: 2", "type: add, from: [b, b1.g, e]", OUT)) == {
        "e": "tokens",
        "b1.g": "e",
        "b1.multiply1": "e b1.g",
        "b2.g": "b1.multiply1",
        "b2.multiply1": "b1.multiply1 b2.g",
        "add1": "b2.multiply1 b1.g e",
        "output": "add1",
    }


def test_a_name_is_looked_up_from_the_inside_out():
    compiled = graph_of("""
        blocks:
          inner: [{name: x, type: rmsnorm}, {name: sum, type: add, from: [x, y, z, input]}]
          outer: [{name: x, type: rmsnorm}, {name: y, type: rmsnorm}, {name: i, block: inner}]
        layers:
          - {name: z, type: embedding, size: 4}
          - {name: y, type: rmsnorm}
          - {name: o, block: outer}
          - {type: softmax}
    """)
    assert wiring(compiled)["o.i.sum"] == "o.i.x o.y z o.y"


def test_fsmn_is_a_relu_layer_over_its_input_and_its_memory():
    compiled = graph(E, "name: f, type: fsmn, size: 5, order: 6, stride: 2, filter: scalar", OUT)
    memory, linear = compiled.nodes["f.memory"].layer, compiled.nodes["f.linear"].layer
    assert wiring(compiled) == {
        "e": "tokens",
        "f.memory": "e",
        "f.linear": "e f.memory",
        "output": "f.linear",
    }
    assert (memory.order, memory.stride, linear.activation) == (6, 2, "relu")
    assert {name: spec.shape for name, spec in compiled.parameters.items() if name.startswith("f.")} == {
        "f.memory.filter": (7,),
        "f.linear.weight": (8, 5),
        "f.linear.bias": (5,),
    }


DFSMN = "type: dfsmn, size: 5, projection: 4, order: 1"


@pytest.mark.parametrize(
    ("before", "options", "skip"),
    [
        ((), "", ""),
        ((), ", skip: true", " e"),
        ((f"name: a, {DFSMN}",), "", " a.sum"),
        ((DFSMN, "type: dropout", "name: n, type: rmsnorm"), "", " n"),
        ((DFSMN,), ", skip: false", ""),
        ((DFSMN,), ", type: cfsmn", ""),
        ((DFSMN, LINEAR), "", ""),
        ((f"{DFSMN}, projection: 3",), "", ""),
    ],
)
def test_a_dfsmn_block_adds_the_output_of_a_like_block(before, options, skip):
    found = wiring(graph(E, *before, f"name: d, {DFSMN}{options}", OUT))
    assert (found["d.projection"], found["d.memory"]) == ("d.hidden", "d.projection")
    assert found["d.sum"] == f"d.projection d.memory{skip}"


def test_only_the_layers_of_a_loop_run_frame_by_frame():
    compiled = graph(E, "name: s, type: add, from: [e, h@-1]", f"name: h, {LINEAR}", "type: rmsnorm", OUT)
    loops = [{node.name for node in stage.nodes} for stage in compiled.stages if stage.loop]
    assert loops == [{"s:in2", "s", "h"}]
    assert [stage.loop for stage in compiled.stages] == [False, True, False, False]


def test_initial_values_depend_on_the_seed_and_the_name_alone():
    first, reseeded, longer = (
        dict(initial_values(graph(E, *[LINEAR] * depth, OUT), seed))
        for depth, seed in ((1, 0), (1, 1), (2, 0))
    )
    assert all(np.array_equal(values, longer[name]) for name, values in first.items())
    assert not np.allclose(first["e.table"], reseeded["e.table"])
    assert not np.allclose(longer["linear1.weight"], longer["linear2.weight"])


MISTAKES = {
    "'linear1': there is no layer or stream 'hiden'; did you mean 'hidden'?": (
        "name: hidden, type: embedding, size: 4",
        f"{LINEAR}, from: hiden",
        OUT,
    ),
    "'linear1': cannot read 'e@1'; write name, or name@-k": (E, f"{LINEAR}, from: e@1", OUT),
    "has no delay; read one of them as name@-1": (
        E,
        f"name: a, {LINEAR}, from: [e, b]",
        f"name: b, {LINEAR}",
        OUT,
    ),
    "'a': the loop a -> a has no delay": (E, "name: a, type: rmsnorm, from: [e, a]", OUT),
    "nothing on its loop sets a width": (E, "name: a, type: rmsnorm, from: [e, a@-1]", OUT),
    "'add1': its sources must be equally wide, but have widths [4, 5]": (
        E,
        "name: a, type: linear, size: 5",
        "type: add, from: [e, a]",
        OUT,
    ),
    "'multiply1': 'multiply' needs several sources": (E, "type: multiply", OUT),
    "'linear1': no output depends on it": (E, LINEAR, f"{OUT}, from: e"),
    "'rmsnorm1': no output depends on it": (E, "type: rmsnorm, from: [e, e]", f"{OUT}, from: e"),
    "it has no output": (E, LINEAR),
    "'output2': it cannot read the output 'output'": (E, OUT, OUT),
    "'output': there is no stream 'token'; did you mean 'tokens'?": (E, f"{OUT}, target: token"),
    "'linear1': 'tokens' holds symbols; read it through an embedding": (LINEAR, OUT),
    "'embedding1': it reads one stream of symbols": (E, "type: embedding, size: 4", OUT),
    "for earlier words, set 'context'": (f"{E}, from: tokens@-1", OUT),
    "'e': this name is used twice": (E, f"name: e, {LINEAR}", OUT),
    "'input' is what enters a block": (E, f"name: input, {LINEAR}", OUT),
    "there is no block 'gates'; did you mean 'gate'?": (E, "block: gates", OUT),
    "layers; lower 'repeat'": (E, "block: gate, repeat: 1000000", OUT),
    "'output': it needs a table of shape (40, 5), but 'e' has (40, 4); put a linear layer of size 4": (
        E,
        "type: linear, size: 5",
        f"{OUT}, tie: true",
    ),
    "'output': there is no embedding 'a' to tie to": (E, f"name: a, {LINEAR}", f"{OUT}, tie: a"),
    "'output': the model has 2 embeddings; name one in 'tie'": (
        E,
        "name: f, type: embedding, size: 4, from: tokens",
        "type: add, from: [e, f]",
        f"{OUT}, tie: true",
    ),
    "'memory1': it looks ahead, so this language model would see its own target": (
        E,
        "type: memory, order: 1, lookahead: 1",
        LINEAR,
        OUT,
    ),
    "'c.reversed': it looks ahead": (E, "name: c, type: gru, size: 4, bidirectional: true", OUT),
    "'m': a layer on a feedback loop cannot look ahead": (
        E,
        f"{LINEAR}, from: [e, m@-1]",
        "name: m, type: memory, order: 0, lookahead: 1",
        OUT,
    ),
    "'ctc' needs a stream of transcripts": (E, "type: ctc"),
    "'f.memory': it looks ahead": (E, "name: f, type: fsmn, size: 4, order: 0, lookahead: 2", "type: nce"),
}


@pytest.mark.parametrize(("message", "layers"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named(message, layers):
    with pytest.raises(InputError) as refusal:
        graph(*layers)
    assert message in str(refusal.value)


@pytest.mark.parametrize("blocks", ["a: [{block: a}]", "a: [{block: b, repeat: 2}], b: [{block: a}]"])
def test_a_block_that_contains_itself_is_refused(blocks):
    with pytest.raises(InputError, match=r"layer 'a1': .* contain itself"):
        graph_of(f"{{blocks: {{{blocks}}}, layers: [{{{E}}}, {{block: a}}, {{{OUT}}}]}}")


def test_the_size_and_cost_of_the_penn_treebank_model():
    compiled = Graph(
        load_config(Path(__file__).parents[2] / "scripts/bench/configs/ptb-gated.yaml").model, schema(10_000)
    )
    products = 20 * 192 + 192 * 192 + 2 * 192 * 384  # a block's filter, gate and two linear layers
    biases_and_gains = 192 + 384 + 192 + 2 * 192
    assert (
        compiled.parameter_count == 10_000 * (192 + 1) + 3 * (products + biases_and_gains) + 192 == 2_498_128
    )
    assert compiled.multiply_adds == 3 * products + 192 * (512 + 1)


def test_the_fast_model_costs_no_more_than_the_plain_gated_one():
    def cost(path):
        config = load_config(Path(__file__).parents[2] / path)
        return Graph(config.model, schema(10_000)).multiply_adds * config.training.epochs

    assert cost("configs/ptb-fast.yaml") <= cost("scripts/bench/configs/ptb-gated.yaml") == 5 * 662_976


def test_a_topic_block_does_not_take_a_layer_of_its_own_for_the_words():
    with pytest.raises(ValueError, match="has a layer 'z' of its own"):
        graph("name: z, type: embedding, size: 4", "type: topic, size: 4, words: z", OUT)
