"""Per-sample gradients of every language model in transformers, shrunk, on padded rows.

Each is compared with a loop. One that cannot be shrunk, or fails in the loop, is left out.
"""

import argparse
import collections
import contextlib
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import torchext

KINDS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")
SMALL = {
    128: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions",
    32: """hidden_size d_model n_embd emb_dim dim embedding_size embed_dim word_embed_proj_dim
        intermediate_size ffn_dim d_ff n_inner d_inner dff hidden_dim encoder_ffn_dim
        decoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size""",
    16: "head_dim d_kv kv_channels kv_lora_rank q_lora_rank v_head_dim qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        num_decoder_layers num_attention_heads num_key_value_heads n_head n_heads num_heads
        encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_k""",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id pad_index",
}


def shrunk(kind, name):
    config_class = transformers.CONFIG_MAPPING[kind]
    usual = vars(config_class())
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split() if key in usual}
    config, cls = config_class(**sizes), getattr(transformers, name)
    with torch.device("meta"):
        if sum(p.numel() for p in cls(config).parameters()) > 3e6:
            raise ValueError("too large")
    return cls(config).eval()


def verdict(kind, name):
    torch.manual_seed(0)
    masks = (torch.arange(8) < torch.tensor([[8], [5], [6], [3]])).long()
    rows = torch.randint(3, 100, masks.shape) * masks

    def loss(call, row, mask):
        given = {"input_ids": row[None], "attention_mask": mask[None]}
        if model.config.is_encoder_decoder:
            given["decoder_input_ids"] = row[None]
        return (call(**given).logits[0].logsumexp(-1) * mask).mean()

    want = None
    with contextlib.suppress(Exception):
        model = shrunk(kind, name)
        params = {key: p for key, p in model.named_parameters() if p.requires_grad}
        losses = (loss(model, *example) for example in zip(rows, masks))
        want = [torch.autograd.grad(x, [*params.values()], materialize_grads=True) for x in losses]
    if want is None:
        return "left out", ""

    def of(params, *example):
        return loss(lambda **given: torchext.functional_call(model, params, (), given), *example)

    try:
        mapped = torchext.vmap(torchext.grad(of), (None, 0, 0), randomness="same")
        report = torchext.explain(mapped)({k: p.detach() for k, p in params.items()}, rows, masks)
    except Exception as error:
        return "raised", repr(error)[:400]
    got = torch.cat([g.flatten(1) for g in report.result.values()], 1)
    want = torch.stack([torch.cat([g.flatten() for g in each]) for each in want])
    if not (got - want).norm() <= 1e-3 * want.norm():
        return "differs", f"by {(got - want).norm() / want.norm():.2g}"
    slow = [f"{x.cause} at {x.file}:{x.line}" for x in report.findings if not x.rejoined]
    return ("not vectorized", "; ".join(slow)) if slow else ("vectorized", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types, such as llama; by default all")
    chosen = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    names = {}
    for each in KINDS:
        names |= getattr(modeling_auto, f"MODEL_FOR_{each}_MAPPING_NAMES")
    counts = collections.Counter()
    for kind in chosen or sorted(names):
        outcome, detail = verdict(kind, names[kind])
        counts[outcome] += 1
        if detail:
            print(f"{kind}: {outcome}: {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    raise SystemExit(bool(counts["raised"] or counts["differs"]))


if __name__ == "__main__":
    main()
