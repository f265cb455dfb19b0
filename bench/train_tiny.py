#!/usr/bin/env python3
"""Trains a tiny Qwen3.5-MoE with an MTP head, for figures that need learnt weights.

    bible -f Gen1:1-Rev22:21 > kjv.txt
    bench/train_tiny.py kjv.txt models

That is the King James Bible, which is in the public domain, from Debian's bible-kjv. The model is
written to models/trained, beside calibration.txt and unseen.txt; it is trained on neither.
The default size suits one core, and `--device cuda --layers 12 --width 512 --windows 32` a card.
"""

import argparse
import json
import re
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

WINDOW = 256
DRAFT_SHARE, BALANCE_SHARE = 0.4, 0.01  # of the loss
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = "{% for turn in messages %}{{ turn.content }}\n{% endfor %}"
CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 1024,
    "eos_token_id": 0,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
    "full_attention_interval": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}


def config_for(layers: int, width: int) -> dict[str, Any]:
    return CONFIG | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": width // 128,
        "linear_num_key_heads": width // 256,
        "linear_num_value_heads": width // 128,
        "moe_intermediate_size": width // 4,
        "shared_expert_intermediate_size": width // 4,
    }


def split_text(text: str) -> tuple[str, str, str]:
    """Training, calibration and unseen text, dealt out in passages of 16 lines."""
    lines = [re.sub(r"^\w+:\d+ ", "", line) for line in text.splitlines(keepends=True)]
    parts: tuple[list[str], ...] = ([], [], [])
    for number, line in enumerate(lines):
        parts[{10: 1, 30: 2}.get(number // 16 % 40, 0)].append(line)
    return "".join(parts[0]), "".join(parts[1]), "".join(parts[2])


def train_tokenizer(text: str) -> Any:
    tokenizer = Tokenizer(models.BPE())
    digits = pre_tokenizers.Digits(individual_digits=True)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, words])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"],
        special_tokens=CONTROLS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(text.splitlines(keepends=True), trainer)
    return tokenizer


def sorted_experts(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What transformers' experts compute, without a full-size gradient for each expert."""
    order = ids.flatten().argsort()
    rows = order // ids.shape[1]
    groups = x.index_select(0, rows).split(
        ids.flatten().bincount(minlength=len(experts.down_proj)).tolist()
    )
    shares = weights.flatten()[order, None].split([len(group) for group in groups])
    outputs = []
    for group, share, gate_up, down in zip(
        groups, shares, experts.gate_up_proj.unbind(), experts.down_proj.unbind(), strict=True
    ):
        gate, up = (group @ gate_up.T).chunk(2, dim=-1)
        outputs.append((functional.silu(gate) * up * share) @ down.T)
    return torch.zeros_like(x).index_add(0, rows, torch.cat(outputs))


class Model(nn.Module):  # type: ignore[misc]  # torch is not installed for the linters
    """The trunk and the head, whose attributes carry the names of Qwen's files."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        config = AutoConfig.for_model(**json.loads(json.dumps(settings)))
        self.model: Any = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").model
        width = config.hidden_size
        self.mtp: Any = nn.Module()
        self.mtp.fc = nn.Linear(2 * width, width, bias=False)
        attention = config.layer_types.index("full_attention")
        self.mtp.layers = nn.ModuleList([qwen.Qwen3_5MoeDecoderLayer(self.model.config, attention)])
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            setattr(self.mtp, name, qwen.Qwen3_5MoeRMSNorm(width))
        self.imbalance: list[Tensor] = []
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.3 if "conv1d" in name else 0.03)
            elif name.endswith("A_log"):  # the default forgets within a token
                nn.init.uniform_(parameter, -4, -1)
        for layer in [*self.model.layers, *self.mtp.layers]:
            layer.mlp.experts.forward = sorted_experts.__get__(layer.mlp.experts)
            layer.mlp.gate.register_forward_hook(self.note_routes)

    def note_routes(self, _router: Any, _inputs: Any, routes: tuple[Tensor, ...]) -> None:
        """The Switch Transformer's loss, least when the experts share the tokens evenly."""
        logits, _, ids = routes
        load = ids.flatten().bincount(minlength=logits.shape[1]) / ids.numel()
        self.imbalance.append(logits.shape[1] * (load * logits.softmax(-1).mean(0)).sum())

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The trunk's logits after each token, and the head's after each but the first."""
        self.imbalance.clear()
        table = self.model.embed_tokens
        hidden = self.model(input_ids=tokens, use_cache=False).last_hidden_state
        embedded = self.mtp.pre_fc_norm_embedding(table(tokens[:, 1:]))
        x = self.mtp.fc(torch.cat([embedded, self.mtp.pre_fc_norm_hidden(hidden[:, :-1])], -1))
        positions = torch.arange(1, tokens.shape[1], device=x.device).expand(3, len(tokens), -1)
        x = self.mtp.layers[0](x, self.model.rotary_emb(x, positions))
        return hidden @ table.weight.T, self.mtp.norm(x) @ table.weight.T


def orthogonal(update: Tensor) -> Tensor:
    """Muon's step (Keller Jordan, 2024): Newton-Schulz rounds bring singular values near 1."""
    tall = update.shape[-2] > update.shape[-1]
    x = update.mT if tall else update
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(4):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if tall else x


def train(model: Model, tokens: Tensor, windows: int, seconds: float) -> None:
    """The schedule follows CPU time, so the run ends on time on any machine."""
    named = dict(model.named_parameters())
    matrices = [p for name, p in named.items() if re.search("proj|fc.w", name) and p.shape[-2] > 16]
    others = [p for p in named.values() if not any(p is matrix for matrix in matrices)]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0, fused=True)
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    start, step = time.process_time(), 0
    while (spent := (time.process_time() - start) / seconds) < 1:
        step += 1
        starts = torch.randint(len(tokens) - WINDOW, (windows, 1))
        batch = tokens[starts + torch.arange(WINDOW + 1)]
        logits, drafts = model(batch[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        teacher = logits[:, 1:].detach().softmax(-1)
        drafting = functional.cross_entropy(drafts.flatten(0, 1), teacher.flatten(0, 1))
        model.zero_grad()
        total: Any = loss + DRAFT_SHARE * drafting + BALANCE_SHARE * sum(model.imbalance)
        total.backward()

        pace = min(1, step / 20, (1 - spent) / 0.6)
        adam.param_groups[0]["lr"] = 5e-3 * pace
        adam.step()
        with torch.no_grad():
            for matrix, momentum in zip(matrices, momenta, strict=True):
                assert matrix.grad is not None
                momentum.lerp_(matrix.grad, 0.1)
                matrix.sub_(orthogonal(matrix.grad.lerp(momentum, 0.9)), alpha=0.015 * pace)
        if step % 50 == 0 or step == 10:
            print(f"{spent:4.0%}  step {step}  loss {loss.item():.3f}", flush=True)


def report(model: Model, tokens: Tensor) -> None:
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)[:64]
    with torch.no_grad():
        logits, drafts = model(windows)
    loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), windows[:, 1:].flatten())
    agreement = (drafts.argmax(-1) == logits[:, 1:].argmax(-1)).float().mean()
    print(f"unseen text: perplexity {loss.exp():.2f}, MTP head agrees at top-1 on {agreement:.1%}")


def save(model: Model, tokenizer: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: tensor.bfloat16().cpu() for name, tensor in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": CONTROLS[0],
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    config = model.settings | {"torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=11, help="of CPU time")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--width", type=int, default=256, help="a multiple of 256")
    parser.add_argument("--windows", type=int, default=6, help=f"of {WINDOW} tokens, in a step")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    training, calibration, unseen = split_text(args.text.read_text(encoding="utf-8-sig"))
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "calibration.txt").write_text(calibration)
    (args.folder / "unseen.txt").write_text(unseen)
    tokenizer = train_tokenizer(training)
    model = Model(config_for(args.layers, args.width)).to(args.device)
    learnt, tested = (
        torch.tensor(tokenizer.encode(text).ids, device=args.device) for text in (training, unseen)
    )
    train(model, learnt, args.windows, args.minutes * 60)
    save(model, tokenizer, args.folder / "trained")
    report(model, tested)


if __name__ == "__main__":
    main()
