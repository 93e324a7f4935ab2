"""Tokens, decoded text and chats are those of the real transformers, for each way to write them."""

import datetime
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import evojax_lab as el
from evojax_lab.networks.language import folder
from evojax_lab.networks.language.text import Text
from tests import tiny_models

transformers = pytest.importorskip("transformers")

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEXTS = [
    "a bad cab",
    " a  b\n\nc 's 123 . e\N{COMBINING ACUTE ACCENT} \N{SNOWMAN}",
    "<s>a</s> b<tool> c <tool>d <pad> <x>a<y> <|endoftext|> <unk>",
]
CHAT = [{"role": "system", "content": "a <é>"}, {"role": "user", "content": " b</s>c "}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ x_token }}"
)


def sentence_pieces():
    """As Llama 2's file has it, with a normaliser that puts a space before each stretch of text."""
    letters = "abcde"
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), SPACE, *letters]
    pieces += [SPACE + x for x in letters]
    merges = [(SPACE, x) for x in letters]
    numbers = {x: i for i, x in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(numbers, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


def byte_pairs():
    """Its steps are those of no class, so it shows whether a class has put in its own."""
    merges = [("Ġ", "b"), ("1", "2"), ("a", "Ġb"), ("Ċ", "Ċ"), ("'", "s")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<s>"])
    tokenizer.add_tokens(["</s>"])
    tokenizer.enable_truncation(4)
    return tokenizer


def words():
    pieces = ["<unk>", "a", "b", "c", ".", "'s"]
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def token(content, **flags):
    return {"content": content, "normalized": False} | flags


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
LISTED = {"300": token("<tool>", lstrip=True), "301": token("<pad>", rstrip=True, special=True)}
OLD_FILES = {
    "special_tokens_map.json": {"bos_token": token("<x>", rstrip=True), "pad_token": "<pad>"},
    "added_tokens.json": {"<pad>": 301, "<tool>": 300},
}
CLEAN = {"clean_up_tokenization_spaces": True}
# The type of the model, its tokenizer.json, its tokenizer_config.json, and other files.
CONVENTIONS = {
    "no class": ("llama", sentence_pieces, {"add_bos_token": False, "add_eos_token": True}, {}),
    "legacy": ("llama", sentence_pieces, LLAMA | {"legacy": True}, {}),
    "not legacy": ("llama", sentence_pieces, LLAMA | {"legacy": False}, {}),
    "no prefix": ("llama", sentence_pieces, LLAMA | {"add_prefix_space": False}, {}),
    "Llama of bytes": ("llama", byte_pairs, LLAMA, {}),
    "listed": ("llama", sentence_pieces, {"added_tokens_decoder": LISTED}, OLD_FILES),
    "listed for a class": ("gpt2", byte_pairs, {"added_tokens_decoder": LISTED}, {}),
    "old files": ("llama", sentence_pieces, LLAMA | {"bos_token": "<s>"}, OLD_FILES),
    "named": ("llama", byte_pairs, {"x_token": "<x>", "additional_special_tokens": ["<y>"]}, {}),
    "extra": ("gpt2", byte_pairs, {"extra_special_tokens": {"x_token": "<x>"}}, {}),
    "split": ("llama", sentence_pieces, {"split_special_tokens": True}, {}),
    "GPT-2": ("gpt2", byte_pairs, {"add_prefix_space": True} | CLEAN, {}),
    "GPT-2 as it stands": ("gpt2", byte_pairs, {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    "GPT-2's in a Llama": ("llama", byte_pairs, {"tokenizer_class": "GPT2Tokenizer"}, {}),
    "Qwen2": ("qwen2", byte_pairs, LLAMA | {"eos_token": "</s>"}, {}),
    "Qwen3": ("qwen3", byte_pairs, {}, {}),
    "Qwen3 with its class": ("qwen3", byte_pairs, {"tokenizer_class": "Qwen2Tokenizer"}, {}),
    "Llama's in a Qwen3": ("qwen3", byte_pairs, LLAMA, {}),
    "Qwen3 as it stands": ("qwen3", byte_pairs, {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    "cleaned": ("llama", words, CLEAN, {}),
}


def both(path, model_type, make, settings, others):
    """Write a folder without weights, and return its tokenizer here and in transformers."""
    files = {"config.json": {"model_type": model_type}}
    files["tokenizer_config.json"] = {"chat_template": TEMPLATE} | settings
    make().save(str(path / "tokenizer.json"))
    for name, content in (files | others).items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Text(folder.read_texts(path)), transformers.AutoTokenizer.from_pretrained(path)


def assert_same_chat(ours, theirs, chat=CHAT):
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ours.encode(chat, None, datetime.datetime.now()).tokens == expected


def assert_same_text(ours, theirs):
    for text in TEXTS:
        tokens = theirs(text)["input_ids"]
        assert ours.encode(text, False, datetime.datetime.now()).tokens == tokens
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)
    assert_same_chat(ours, theirs)


@pytest.mark.parametrize("name", CONVENTIONS)
def test_tokens_and_text_are_those_of_transformers(name, tmp_path):
    assert_same_text(*both(tmp_path, *CONVENTIONS[name]))


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}{% set x = 1 %}"
        "{% endgeneration %}\n{{ x }}{% if loop.index > 1 %}{% break %}{% endif %}{% endfor %}",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=1, sort_keys=True) }}"
        "{{ messages | tojson(True, separators=(',', ':')) }}",
        "{% set n = namespace(a=1) %}{% set n.a = n.a + 1 %}{{ n.a }}{{ dict(b=range(2) | list) }}"
        "{{ dict.fromkeys('ab') }}{{ strftime_now('%Y') | length }}{{ tools }}{{ documents }}",
    ],
)
def test_a_template_has_the_tags_filters_and_names_of_transformers(template, tmp_path):
    called = {"role": "assistant", "content": None, "reasoning": "a", "tool_calls": [{"id": 1}]}
    pair = both(tmp_path, "gpt2", byte_pairs, {}, {"chat_template.jinja": template})
    assert_same_chat(*pair, [*CHAT, called, {"role": "assistant", "tool_calls": []}])


@pytest.mark.parametrize("thinking", [None, True, False])
def test_a_template_is_told_whether_to_think_as_in_transformers(thinking, tmp_path):
    template = (
        "{% for m in messages[::-1] if not m.content.startswith('a') %}"
        "{{ m.content.split('</think>')[-1].lstrip() }}{% endfor %}"
        "{{ enable_thinking if enable_thinking is defined else 'untold' }}"
    )
    chat = [*CHAT, {"role": "assistant", "content": "<think>b</think> c"}]
    ours, theirs = both(tmp_path, "qwen3", byte_pairs, {"chat_template": template}, {})
    switch = {} if thinking is None else {"enable_thinking": thinking}
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True, **switch)["input_ids"]
    assert ours.encode(chat, None, datetime.datetime.now(), thinking).tokens == expected


def test_of_several_templates_the_default_is_used(tmp_path):
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    assert_same_chat(*both(tmp_path, "gpt2", byte_pairs, {"chat_template": named}, {}))
    others = {"additional_chat_templates/tool_use.jinja": "c"}
    ours, _ = both(tmp_path, "gpt2", byte_pairs, {}, others)
    with pytest.raises(ValueError, match=r"\['tool_use'\] is the 'default'"):
        ours.encode("a", None, datetime.datetime.now())
    assert_same_chat(*both(tmp_path, "gpt2", byte_pairs, {}, {"chat_template.jinja": "d"}))


def test_a_reply_keeps_its_first_space_unless_it_is_a_message(tmp_path):
    ours, theirs = both(tmp_path, *CONVENTIONS["not legacy"])
    reply = theirs("b c", add_special_tokens=False)["input_ids"]
    now = datetime.datetime.now()
    assert ours.decode(reply, ours.encode("a", False, now)) == " b c"
    assert ours.decode(reply, ours.encode("a", True, now)) == "b c"
    stray_byte = theirs.convert_tokens_to_ids(["<0xFF>"])
    assert ours.decode(stray_byte, ours.encode("é", False, now)) == theirs.decode(stray_byte)


@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_choice_has_the_tokens_that_it_has_in_the_whole_text(name, tmp_path):
    ours, theirs = both(tmp_path, *CONVENTIONS[name])
    prompt = ours.encode("c", False, datetime.datetime.now())
    start = theirs("c", add_special_tokens=False)["input_ids"]
    whole = theirs("c b c", add_special_tokens=False)["input_ids"]
    assert start + ours.encode_reply(" b c", prompt) == whole


def test_a_saved_folder_gives_transformers_the_same_tokens(tmp_path):
    source = tiny_models.write(tmp_path / "source")
    others = {"added_tokens.json": {"<tool>": 44}, "additional_chat_templates/default.jinja": "ab"}
    for name, content in others.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content if isinstance(content, str) else json.dumps(content))
    el.LanguageModel.load(source).save(tmp_path / "saved")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert_same_text(Text(folder.read_texts(source)), theirs)
