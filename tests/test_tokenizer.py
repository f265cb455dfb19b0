"""Token ids equal those of the tokenizers package, from folders and from GGUF files."""

import json
import random
from functools import cache

import gguf
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*"]
SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre.ByteLevel(add_prefix_space=False)


def split(*alternatives):
    pattern = "|".join([*alternatives, r"\s*[\r\n]+|\s+(?!\S)|\s+"])
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), BYTES])


# By their names in GGUF.
PRE_TOKENIZERS = {
    "qwen35": split(
        CONTRACTION, LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    ),
    "qwen2": split(CONTRACTION, LEAD + r"\p{L}+", r"\p{N}", SIGNS),
    "llama-bpe": split(CONTRACTION, LEAD + r"\p{L}+", r"\p{N}{1,3}", SIGNS),
    "dbrx": split(CONTRACTION, LEAD + r"\p{L}+", r"\p{N}{1,3}", SIGNS),
    "gpt-4o": split(*(f"{c}{CONTRACTION}?" for c in CASED), r"\p{N}{1,3}", SIGNS_AND_SLASHES),
    "tekken": split(*CASED, r"\p{N}", SIGNS_AND_SLASHES),
    "smollm": pre.Sequence([pre.Digits(individual_digits=True), GPT2]),
    "gpt-2": GPT2,
    "olmo": GPT2,
}
WITH_NFC = {"qwen35", "qwen2", "olmo"}
IGNORING_MERGES = {"llama-bpe", "tekken"}

FRAGMENTS = [
    *["The mill", " wheel", " turns", "It's", " they'LL", "'ſ", "camelCase", "HTTPServer"],
    *["for (i = 0; i < n; i++) {", "a/b/\n/", "x_1", "...", "1234567", " 3.14", "½", "٣"],
    *[" ", "   ", "\n", "\n\n", "\t", " \r ", "\x0b", "\x1c", "\x85", "\xa0", "\u180e", "\u2028"],
    *["\u3000", "\u200b", "\ufeff", "😀", "👩\u200d🌾", "🇮🇳", "नमस्ते", " दुनिया", "\u0958"],
    *["สวัสดี", "น้ำ", "水車", "é", "e\u0301", "\u0307\u0323", "\u0344", "\u0f73", "\u212b"],
    *["\u1100\u1161\u11a8", "가\u11a7", "<|end|>", "<|en", "<think>", "<think", "millrace"],
]


def mixed_text(seed, count):
    return "." + "".join(random.Random(seed).choices(FRAGMENTS, k=count))


TEXT = mixed_text(1, 6000)


@cache
def trained_model():
    """Trained across the boundaries of pieces, so that any wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES
    trainer = trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    samples = [mixed_text(seed, 3).replace("|>", "") for seed in range(9000)]
    tokenizer.train_from_iterator(samples, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    model["vocab"].setdefault("Ġunmerged", len(model["vocab"]))  # no merge leads to it
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def make(name="qwen35"):
    tokenizer = Tokenizer(models.BPE(*trained_model(), ignore_merges=name in IGNORING_MERGES))
    tokenizer.pre_tokenizer = PRE_TOKENIZERS[name]
    if name in WITH_NFC:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.encode_special_tokens = True
    return tokenizer


def write_folder(folder, tokenizer, change=None):
    description = json.loads(tokenizer.to_str())
    if change:
        change(description)
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def write_gguf(folder, tokenizer, name, *, model="gpt2", architecture="llama", template=None):
    vocabulary = tokenizer.get_vocab()
    types = [gguf.TokenType.NORMAL] * len(vocabulary)
    for index, token in tokenizer.get_added_tokens_decoder().items():
        types[index] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    for byte in range(256 if model == "gemma4" else 0):
        types[vocabulary[f"<0x{byte:02X}>"]] = gguf.TokenType.BYTE
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", architecture)
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(name)
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_eos_token_id(vocabulary["<|end|>"])
    if template:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return folder / "vocabulary.gguf"


@pytest.fixture
def check(headrace):
    def compare(model, tokenizer, text=TEXT + " unmerged"):
        ids = headrace("tokenize", model, stdin=text).stdout.split()
        assert [int(i) for i in ids] == tokenizer.encode(text).ids

    return compare


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_folder_and_gguf_equal_the_reference(check, tmp_path, name):
    tokenizer = make(name)
    check(write_folder(tmp_path, tokenizer), tokenizer)
    check(write_gguf(tmp_path, tokenizer, name), tokenizer)


def test_the_text_tells_the_pre_tokenizers_apart():
    results = {tuple(make(name).encode(TEXT + " unmerged").ids) for name in PRE_TOKENIZERS}
    assert len(results) == len(PRE_TOKENIZERS)


@pytest.mark.parametrize(("architecture", "like"), [("refact", "smollm"), ("granitemoe", "gpt-2")])
def test_refact_isolates_digits_except_in_granite(check, tmp_path, architecture, like):
    check(write_gguf(tmp_path, make(like), "refact", architecture=architecture), make(like))


@pytest.mark.parametrize(
    "step",
    [
        pre.Digits(individual_digits=False),
        pre.Split("...", "isolated"),
        pre.Split(Regex(r"\s+"), "removed"),
        pre.Split(Regex(r"\S+ ?"), "removed", invert=True),
        pre.Split(Regex(r"(?=(\d{3})+(?!\d))"), "isolated"),
    ],
)
def test_other_steps(check, tmp_path, step):
    tokenizer = make()
    tokenizer.pre_tokenizer = pre.Sequence([step, BYTES])
    check(write_folder(tmp_path, tokenizer), tokenizer)


def test_added_tokens_with_options(check, tmp_path):
    tokenizer = make()
    tokenizer.add_tokens(
        [
            AddedToken("race", normalized=False, lstrip=True, rstrip=True),
            AddedToken("turns", normalized=False, rstrip=True),
            AddedToken("水", normalized=False, lstrip=True),
            AddedToken("end", normalized=False),  # also inside a control token's spelling
            AddedToken("<thi", normalized=False),
            AddedToken("éé", normalized=True),
        ]
    )
    check(write_folder(tmp_path, tokenizer), tokenizer)


@pytest.mark.parametrize("name", ["qwen35", "llama-bpe"])
def test_merging_never_arrives_at_a_control_token(headrace, tmp_path, name):
    tokenizer = make(name)
    assert tokenizer.encode("...").tokens == ["..."]
    tokenizer.add_special_tokens(["..."])
    ids = headrace("tokenize", write_folder(tmp_path, tokenizer), "-p", "...").stdout.split()
    assert len(ids) > 1
    assert "".join(tokenizer.id_to_token(int(i)) for i in ids) == "..."


def test_merges_as_strings(check, tmp_path):
    def join_merges(description):
        description["model"]["merges"] = [" ".join(m) for m in description["model"]["merges"]]

    check(write_folder(tmp_path, make(), join_merges), make())


@pytest.mark.parametrize("unit", [".", " ", "\n", "1", "<", "水", "\u0307\u0323"], ids=ascii)
def test_a_long_run(check, tmp_path, unit):
    check(write_folder(tmp_path, make()), make(), "a" + unit * (200_000 // len(unit.encode())))


def test_template_in_gguf(headrace, tmp_path):
    tokenizer = make()
    model = write_gguf(tmp_path, tokenizer, "qwen35", template="{{ eos_token }}<think>")
    ids = headrace("tokenize", model, "--chat", "-p", "hi").stdout.split()
    assert [tokenizer.id_to_token(int(i)) for i in ids] == ["<|end|>", "<think>"]


@pytest.fixture
def refusal(headrace):
    def run(model, text="hi"):
        message = headrace("tokenize", model, "-p", text, status=1).stderr
        assert message.count("\n") == 1
        return message

    return run


def split_by(pattern):
    return lambda d: d["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": pattern})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d["model"].update(type="Unigram"), '"Unigram" is not supported'),
        (lambda d: d.update(normalizer={"type": "Replace"}), '"Replace" is not supported'),
        (lambda d: d.update(pre_tokenizer={"type": "Metaspace"}), '"Metaspace" is not supported'),
        (lambda d: d.update(pre_tokenizer=None), "without ByteLevel"),
        (lambda d: d.pop("model"), "model is missing"),
        (lambda d: d["model"]["vocab"].update(far=2**40), '"far" has no id'),
        (lambda d: d["model"]["merges"].append(["no", "such"]), 'merge "no such"'),
        (lambda d: d["model"]["merges"].append(7), "merge"),
        (split_by("("), "missing closing parenthesis"),
    ],
)
def test_a_description_that_cannot_be_followed(refusal, tmp_path, change, cause):
    message = refusal(write_folder(tmp_path, make(), change))
    assert cause in message
    assert "tokenizer.json" in message


def test_a_pattern_that_backtracks_without_end(refusal, tmp_path):
    model = write_folder(tmp_path, make(), split_by(r"(a|aa)+$"))
    assert "match limit" in refusal(model, "a" * 80 + "!")


def test_unknown_names_in_gguf(refusal, tmp_path):
    assert '"novel" (tokenizer.ggml.pre)' in refusal(write_gguf(tmp_path, make(), "novel"))
    assert "SentencePiece" in refusal(write_gguf(tmp_path, make(), "default", model="llama"))


def test_a_setting_in_quotes(refusal, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": "0.5"}')
    assert "temperature must be a number" in refusal(write_folder(tmp_path, make()))


def test_a_folder_without_a_tokenizer(refusal, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "no tokenizer.json" in refusal(tmp_path)


@cache
def of_characters():
    """Gemma's kind: merges start from characters, of which the rarer fall back to bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(vocab_size=1500, limit_alphabet=70, show_progress=False)
    samples = [mixed_text(seed, 3).replace("|>", "") for seed in range(3000)]
    tokenizer.train_from_iterator(samples, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    for byte in range(256):
        model["vocab"][f"<0x{byte:02X}>"] = len(model["vocab"])
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer.model = models.BPE(model["vocab"], merges, byte_fallback=True)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.encode_special_tokens = True
    return tokenizer


def test_characters_with_a_fallback_to_bytes(check, tmp_path):
    tokenizer, text = of_characters(), TEXT + " ▁▁ <0x41> The▁mill"
    assert sum(token.startswith("<0x") for token in tokenizer.encode(text).tokens) > 100
    check(write_folder(tmp_path, tokenizer), tokenizer, text)
    check(write_gguf(tmp_path, tokenizer, "default", model="gemma4"), tokenizer, text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d["model"]["vocab"].pop("<0xE2>"), "bytes that have no token"),
        (lambda d: d["model"].update(byte_fallback=False), "without ByteLevel"),
        (lambda d: d["pre_tokenizer"].update(pattern={"String": "▁"}), '"Split" is not supported'),
    ],
)
def test_characters_in_another_way(refusal, tmp_path, change, cause):
    assert cause in refusal(write_folder(tmp_path, of_characters(), change))
