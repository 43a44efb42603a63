"""Unmodified models of the transformers library, built from small configs."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from oracles import check_per_sample, gradient, loop, parameters_of
from torch.testing import assert_close

import torchext

transformers = pytest.importorskip("transformers", reason="the test extra is not installed")

EXAMPLES = Path(__file__).parents[2] / "examples"
ENCODER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)


def gpt2(**options):
    sizes = dict(vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=4)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options)
    return transformers.GPT2LMHeadModel(config)


def bert(**options):
    return transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=32, **ENCODER, **options)
    )


def llama(**options):
    config = transformers.LlamaConfig(vocab_size=32, num_key_value_heads=2, **ENCODER, **options)
    return transformers.LlamaForCausalLM(config)


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3
    )
    model = transformers.ResNetForImageClassification(config)
    # Moves the running statistics off 0 and 1, where a mix-up of members would not show.
    with torch.no_grad():
        model(torch.randn(4, 3, 16, 16))
    return model


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **ENCODER)
    return transformers.ViTForImageClassification(config)


@pytest.mark.parametrize("lengths", [(3, 5, 2), (3, 6, 2)], ids=["all padded", "one full"])
@pytest.mark.parametrize("attention", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("build", [gpt2, bert, llama])
def test_per_sample_gradients_of_padded_sentences(build, attention, lengths):
    loss = runpy.run_path(str(EXAMPLES / "language_model_gradients.py"))["sentence_loss"]
    model = build(attn_implementation=attention).eval()
    tokens = torch.randint(1, 32, (3, 6))
    masks = (torch.arange(6) < torch.tensor(lengths)[:, None]).long()
    params = parameters_of(model)

    per_sample = torchext.vmap(torchext.grad(loss), (None, None, 0, 0))
    report = torchext.explain(per_sample)(params, model, tokens, masks)

    expected = loop(gradient(loss), (None, None, 0, 0))(params, model, tokens, masks)
    assert_close(report.result, expected)
    # The library may drop a mask that hides nothing, and the examples then disagree about that.
    assert {found.kind for found in report.findings} <= ({"split"} if 6 in lengths else set())


@pytest.mark.parametrize("chosen", ["", "decoder", "lm_head", "DenseReluDense", "attention_bias"])
def test_per_sample_gradients_of_some_of_t5(chosen):
    """Its attention mask is learned, so outside autograd tracks it where it is not chosen."""
    sizes = dict(vocab_size=32, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, tie_word_embeddings=False)
    model, tokens = (
        transformers.T5ForConditionalGeneration(config).eval(),
        torch.randint(32, (3, 6)),
    )
    every = model.named_parameters(remove_duplicate=chosen != "lm_head")
    params = {name: p.detach() for name, p in every if chosen in name}

    def loss(params, tokens):
        inputs = {"input_ids": tokens[None], "labels": tokens[None]}
        return torchext.functional_call(model, params, (), inputs).loss

    got = torchext.vmap(torchext.grad(loss), (None, 0))(params, tokens)
    assert params
    assert_close(got, loop(gradient(loss), (None, 0))(params, tokens))


@pytest.mark.parametrize("build", [resnet, vit])
def test_per_sample_gradients_of_images(build, no_loop):
    def loss(call, image, label):
        return call(image[None], labels=label[None]).loss

    check_per_sample(build().eval(), loss, torch.randn(3, 3, 16, 16), torch.arange(3))


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("build", [resnet, vit])
def test_ensemble(build, training, no_loop):
    # In float32, BatchNorm over so few values magnifies rounding past the default tolerance.
    members = [build().double().train(training) for _ in range(3)]
    images, labels = torch.randn(4, 3, 16, 16).double(), torch.randint(3, (4,))
    state = torchext.stack_module_state(members)
    skeleton = copy.deepcopy(members[0]).to("meta")

    def member(state):
        return torchext.functional_call(skeleton, state, (images,), {"labels": labels})

    got = torchext.vmap(member)(state)
    got.loss.sum().backward()

    params, buffers = state
    for i, model in enumerate(members):
        expected = model(images, labels=labels)
        expected.loss.backward()
        assert type(got) is type(expected)
        assert_close(got.logits[i], expected.logits)
        assert_close({k: b[i] for k, b in buffers.items()}, dict(model.named_buffers()))
        grads = {k: p.grad for k, p in model.named_parameters()}
        assert_close({k: p.grad[i] for k, p in params.items()}, grads)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_an_ensemble_of_language_models(chunk_size, no_loop):
    members, tokens = [gpt2().double().eval() for _ in range(3)], torch.randint(32, (2, 6))
    ensemble = torchext.Ensemble(members, chunk_size=chunk_size)
    ensemble(tokens).logits.sin().sum().backward()
    for member in members:
        member(tokens).logits.sin().sum().backward()
    for name, param in ensemble.named_parameters():
        assert_close(param.grad, torch.stack([m.get_parameter(name).grad for m in members]))


def test_an_ensemble_generates(no_loop):
    members, tokens = [gpt2().double().eval() for _ in range(3)], torch.randint(1, 32, (2, 3))
    options = dict(do_sample=False, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
    generate = torchext.Ensemble(members).map(transformers.GPT2LMHeadModel.generate)
    want = torch.stack([member.generate(tokens, **options) for member in members])
    assert_close(generate(tokens, **options), want)


def test_a_sweep_of_adapters_on_one_base(no_loop):
    peft = pytest.importorskip("peft", reason="the test extra is not installed")
    base, tokens = gpt2().double(), torch.randint(32, (2, 6))
    configs = [
        peft.LoraConfig(r=2, lora_alpha=alpha, fan_in_fan_out=True) for alpha in range(1, 11)
    ]
    members = [peft.get_peft_model(copy.deepcopy(base), each).eval() for each in configs]
    ensemble = torchext.Ensemble(members, share_frozen=True)
    frozen = [p for p in ensemble.parameters() if not p.requires_grad]
    assert sum(p.untyped_storage().nbytes() for p in frozen) == 8 * base.num_parameters()
    optimizers = [torch.optim.SGD(member.parameters(), lr=1) for member in members]
    optimizers.append(ensemble.optimizer(torch.optim.SGD, lr=1))
    for model, optimizer in 2 * list(zip((*members, ensemble), optimizers)):
        optimizer.zero_grad()
        model(tokens).logits.sin().sum().backward()
        optimizer.step()
    for twin, member in zip(ensemble, members):
        assert twin.peft_config["default"] == member.peft_config["default"]
        assert_close(twin.merge_and_unload().state_dict(), member.merge_and_unload().state_dict())


def test_adapters_under_reentrant_checkpointing():
    peft = pytest.importorskip("peft", reason="the test extra is not installed")
    config = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)
    base = gpt2(use_cache=False, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).double()
    plain, rows = peft.get_peft_model(base, config).train(), torch.randint(32, (3, 1, 6))
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    params = {name: p.detach() for name, p in plain.named_parameters() if p.requires_grad}

    def loss(params, row, model):
        return torchext.functional_call(model, params, (row,)).logits.sin().sum()

    want = loop(gradient(loss), (None, 0, None))(params, rows, plain)
    assert_close(torchext.vmap(torchext.grad(loss), (None, 0, None))(params, rows, model), want)
    torchext.vmap(loss, (None, 0, None))({}, rows, model).sum().backward()
    for name, each in want.items():
        assert_close(model.get_parameter(name).grad, each.sum(0))


@pytest.mark.parametrize("build", [resnet, vit])
def test_autocast_equals_torchs(build):
    model, images, labels = build().eval(), torch.randn(2, 3, 16, 16), torch.arange(2)

    def step(autocast):
        with autocast("cpu", torch.bfloat16):
            output = model(images, labels=labels)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    got = step(torchext.autocast)
    assert got[0].dtype == torch.bfloat16
    assert_close(got, step(torch.autocast), rtol=0, atol=0)


@pytest.mark.parametrize("build", [resnet, vit])
def test_per_sample_gradients_under_autocast(build, no_loop):
    model, images, labels = build().eval(), torch.randn(3, 3, 16, 16), torch.arange(3)

    def run(vmap, grad, autocast):
        def loss(params, image, label):
            with autocast("cpu", torch.bfloat16):
                output = torchext.functional_call(
                    model, params, image[None], {"labels": label[None]}
                )
            assert output.logits.dtype == torch.bfloat16
            return output.loss

        grads = vmap(grad(loss), (None, 0, 0))(parameters_of(model), images, labels)
        return torch.cat([g.flatten(1) for g in grads.values()], 1)

    got = run(torchext.vmap, torchext.grad, torchext.autocast)
    expected = run(loop, gradient, torch.autocast)
    # Batched kernels round in other places, so allow two steps of bfloat16 in each example's norm.
    error = (got - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 2 * torch.finfo(torch.bfloat16).eps
