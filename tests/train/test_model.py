"""Building, initializing and stepping a model on real ranks, without a `Run`."""

import dataclasses

import pytest
import torch
import transformers

from drawbar.train.batches import Batches
from drawbar.train.config import check_config, new_config
from drawbar.train.corpus import load_corpus
from drawbar.train.learner import build_learner
from drawbar.train.ranks import find_ranks
from drawbar.train.skeleton import build_skeleton, separable_blocks
from drawbar.train.weights import randomize
from tests.ranks import run_ranks
from tests.train.support import (
    ALONE,
    BIOGPT,
    GPT2,
    LLAMA,
    MIXTRAL,
    cache_beside,
    chat,
    corpus_of,
    fatal,
    jsonl,
    train_spec,
    whole_weights,
    written,
)

# Its activation's two scalars get their values in the constructor alone.
APERTUS = LLAMA | {"model_type": "apertus"}
XLM = {"model_type": "xlm", "emb_dim": 16, "n_layers": 1, "n_heads": 2, "pad_token_id": 0}
# Its second and fourth layers use one attention block.
ZAMBA2 = LLAMA | {
    "model_type": "zamba2",
    "num_hidden_layers": 4,
    "layers_block_type": ["mamba", "hybrid"] * 2,
    "mamba_d_state": 4,
    "n_mamba_heads": 2,
    "chunk_size": 8,
}
# Its embedding is a block, and is tied to the head.
BERT = BIOGPT | {"model_type": "bert", "is_decoder": True}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_of(written(tmp_path_factory.mktemp("text") / "a.txt", "some text " * 50))


def _learn(spec, cache, ranks):
    corpus = load_corpus(spec.data, spec.sequence_length, None, cache)
    model = build_skeleton(new_config(spec.model.config, corpus))
    learner, batches = build_learner(model, spec, ranks), Batches(corpus, spec, ranks.rank, ranks.world_size)
    randomize(model, spec.seed)
    first = {name: tensor.clone() for name, tensor in whole_weights(model).items()}
    losses = [learner.validate(batches.validation())]
    losses += [learner.step(step, batches.training(step)).item() for step in range(spec.steps)]
    return first, [*losses, learner.validate(batches.validation())]


def _learn_each(specs, cache):
    ranks = find_ranks()
    pairs = dataclasses.replace(ranks, worker_size=2)
    return [_learn(spec, cache, pairs if spec.sharding == "Hybrid" else ranks) for spec in specs]


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Answers of very different lengths, so that a mean of the ranks' means would be wrong."""
    rows = [chat(f"q{index}", "abc " * (index % 7) + "!") for index in range(30)]
    return written(tmp_path_factory.mktemp("talk") / "a.jsonl", jsonl(rows))


def talk_spec(talk, **changes):
    data, optimizer = {"files": [str(talk)], "format": "Chat"}, {"learningRate": 0.01}
    return train_spec(data=data, optimizer=optimizer, sequenceLength=48, **{"globalBatch": 5} | changes)


@pytest.mark.parametrize(
    ("world_size", "modes"), [(2, ["Replicate", "Full"]), (3, ["Replicate", "Full"]), (4, ["Hybrid"])]
)
def test_the_same_global_batch_gives_the_same_loss_on_any_ranks(talk, world_size, modes):
    cache = cache_beside(talk)
    alone = {size: _learn(talk_spec(talk, globalBatch=size), cache, ALONE) for size in (5, 2)}
    assert all(losses[-1] < losses[0] - 0.2 for _, losses in alone.values())
    specs = [
        talk_spec(talk, globalBatch=size, microBatch=micro_batch, sharding=mode)
        for size, micro_batch in [(5, 1), (2, None)]
        for mode in modes
    ]
    for results in run_ranks(world_size, _learn_each, specs, cache):
        for spec, (their_first, their_losses) in zip(specs, results, strict=True):
            first, losses = alone[spec.global_batch]
            torch.testing.assert_close(their_first, first, rtol=0, atol=0)
            assert their_losses == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    "settings", [MIXTRAL | {"num_local_experts": 3}, ZAMBA2, BERT], ids=lambda s: s["model_type"]
)
def test_stacked_and_shared_weights_learn_sharded_as_they_do_whole(talk, settings):
    specs = [talk_spec(talk, model={"config": settings}, sharding=mode) for mode in ("Full", "Hybrid")]
    first, losses = _learn(specs[0], cache_beside(talk), ALONE)
    for their_first, their_losses in run_ranks(4, _learn_each, specs, cache_beside(talk))[-1]:
        torch.testing.assert_close(their_first, first, rtol=0, atol=0)
        assert their_losses == pytest.approx(losses, rel=1e-4)


def test_what_a_block_does_not_share_is_still_sharded_by_itself(corpus):
    model = build_skeleton(new_config(ZAMBA2, corpus))
    first, second, third, fourth = model.model.layers
    assert list(separable_blocks(model)) == [first, second.mamba_decoder, third, fourth.mamba_decoder]


def test_the_step_is_that_of_a_plain_loop_over_the_models_own_loss(talk):
    spec = talk_spec(talk, microBatch=2, steps=3)
    spec = spec.model_copy(update={"optimizer": spec.optimizer.model_copy(update={"grad_clip": 0.5})})
    first, losses = _learn(spec, cache_beside(talk), ALONE)
    corpus = corpus_of(talk, format="Chat", length=48)
    model = transformers.AutoModelForCausalLM.from_config(new_config(LLAMA, corpus))
    model.load_state_dict(first)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step, rate in enumerate([0.01, 0.0055, 0.001]):
        (part,) = Batches(corpus, talk_spec(talk), 0, 1).training(step).passes
        loss = model(part.inputs, labels=part.targets, shift_labels=part.targets).loss
        assert loss.item() == pytest.approx(losses[1 + step], rel=1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()


def test_recomputing_changes_nothing_and_bf16_changes_little(talk):
    changes = [{}, {"activationCheckpointing": True}, {"precision": "bf16-mixed"}]
    specs = [talk_spec(talk, sharding=mode, **each) for mode in ("Replicate", "Full") for each in changes]
    losses = [each for _, each in run_ranks(2, _learn_each, specs, cache_beside(talk))[0]]
    for plain, recomputed, mixed in (losses[:3], losses[3:]):
        assert recomputed == plain
        assert mixed != plain and mixed == pytest.approx(plain, rel=0.01)


def _learn_compiled(spec, cache):
    graphs = []

    def backend(graph, _):
        """Inductor's code generation would take minutes. The tracing is real."""
        graphs.append(graph)
        return graph.forward

    with torch.compiler.set_stance(force_backend=backend):
        return *_learn(spec, cache, find_ranks()), len(graphs)


def test_compiled_blocks_keep_their_names_and_losses_and_share_their_graphs(tmp_path):
    changes = {"model": {"config": LLAMA | {"num_hidden_layers": 6}}, "sharding": "Full", "steps": 2}
    first, losses = _learn(train_spec(**changes), tmp_path, ALONE)
    weights, compiled, graphs = run_ranks(2, _learn_compiled, train_spec(**changes, compile=True), tmp_path)[
        0
    ]
    assert weights.keys() == first.keys()
    assert compiled == pytest.approx(losses, rel=1e-5)
    assert 0 < graphs < 6


def test_activation_checkpointing_keeps_less_for_the_backward_pass(corpus):
    def kept(recompute):
        spec, model = train_spec(activationCheckpointing=recompute), build_skeleton(new_config(LLAMA, corpus))
        learner, saved = build_learner(model, spec, ALONE), []
        randomize(model, 0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            learner.step(0, Batches(corpus, spec, 0, 1).training(0))
        return len(saved)

    assert kept(True) < kept(False) / 2


@pytest.mark.parametrize(
    "settings",
    [LLAMA | {"tie_word_embeddings": True}, GPT2, MIXTRAL, BIOGPT, APERTUS],
    ids=lambda s: s["model_type"],
)
def test_random_weights_are_drawn_as_transformers_draws_them(corpus, settings):
    models = [build_skeleton(new_config(settings, corpus)) for _ in range(2)]
    for seed, model in enumerate(models):
        build_learner(model, train_spec(), ALONE)
        randomize(model, seed)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(models[0].config)
    ours, theirs = dict(models[0].named_parameters()), dict(reference.named_parameters())
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name].square().mean().sqrt().item() == pytest.approx(
            weight.square().mean().sqrt().item(), rel=0.35
        )
    torch.testing.assert_close(dict(models[0].named_buffers()), dict(reference.named_buffers()))
    assert not torch.equal(*(model.get_input_embeddings().weight for model in models))


def test_a_tied_weight_is_drawn_as_an_embedding_and_not_as_a_head(corpus):
    model = build_skeleton(new_config(LLAMA | {"tie_word_embeddings": True, "pad_token_id": 5}, corpus))
    build_learner(model, train_spec(), ALONE)
    randomize(model, 0)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert [row for row, values in enumerate(model.lm_head.weight) if not values.any()] == [5]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "model_type must name a causal language model"),
        ({"model_type": "lama"}, "did you mean llama?"),
        ({"model_type": "t5"}, "model_type must name a causal language model"),
        ({"model_type": "bert"}, "bert is not a causal language model"),
        (LLAMA | {"model_type": "bert-generation"}, "bert-generation is not a causal language model"),
        ({"model_type": "xlnet", "d_model": 16, "n_head": 2, "n_layer": 1}, "xlnet is not a causal language"),
        (LLAMA | {"is_causal": False}, "sees the tokens that it is to predict"),
        (LLAMA | {"model_type": "gemma3_text", "use_bidirectional_attention": True}, "sees the tokens"),
        ({"model_type": "cpmant"}, "cpmant is not a causal language model"),
        (XLM, "xlm is not a causal language model"),
        (LLAMA | {"hiddenSize": 8}, "did you mean hidden_size?"),
        (LLAMA | {"hidden_size": "big"}, "hidden_size"),
        (LLAMA | {"num_attention_heads": 3}, "attention heads"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (LLAMA | {"hidden_size": 6}, "3"),
        (LLAMA | {"hidden_act": "none"}, "none"),
        (LLAMA | {"vocab_size": 100}, "the tokenizer has 256 tokens"),
        (GPT2 | {"n_positions": 8}, "fewer than train.sequenceLength"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_a_bad_config_is_fatal_and_says_why(corpus, settings, expected):
    def first_step():
        config = new_config(settings, corpus)
        check_config(config, corpus, 16)
        learner = build_learner(build_skeleton(config), train_spec(), ALONE)
        learner.step(0, Batches(corpus, train_spec(), 0, 1).training(0))

    assert expected in fatal("BadModel", first_step)


@pytest.mark.parametrize(
    "settings",
    [XLM | {"causal": True}, LLAMA | {"model_type": "bert", "is_decoder": True}],
    ids=["xlm", "bert"],
)
def test_an_encoder_that_is_made_causal_learns(talk, settings):
    _, losses = _learn(talk_spec(talk, model={"config": settings}), cache_beside(talk), ALONE)
    assert losses[-1] < losses[0]


def _first_step_in_bf16(settings, cache):
    spec = train_spec(model={"config": settings}, sharding="Full", precision="bf16-mixed", steps=1)
    return fatal("BadModel", _learn, spec, cache, find_ranks())


def test_a_model_that_cannot_run_on_bf16_weights_is_fatal_and_says_what_works(tmp_path):
    settings = MIXTRAL | {"model_type": "minimax"}
    assert all("precision to fp32" in said for said in run_ranks(2, _first_step_in_bf16, settings, tmp_path))


def test_settings_that_transformers_translates_are_taken(corpus):
    assert new_config(LLAMA | {"rope_theta": 500.0}, corpus).rope_parameters["rope_theta"] == 500
    assert new_config({"model_type": "gpt2", "hidden_size": 24}, corpus).n_embd == 24


def test_a_mixture_of_experts_learns_from_its_balancing_loss_if_the_config_asks(talk):
    def losses(**settings):
        return _learn(talk_spec(talk, model={"config": MIXTRAL | settings}), cache_beside(talk), ALONE)[1]

    plain, balanced = losses(), losses(output_router_logits=True, router_aux_loss_coef=1.0)
    assert balanced[:2] == plain[:2] and balanced[2:] != plain[2:]
