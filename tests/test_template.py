"""Chat templates render as in jinja2, set up as transformers sets it up."""

import json
import random
from datetime import datetime

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SYSTEM, USER = " Be brief.\n", 'Où est "l\'eau"? 😀 <&>\t'
CONTROL = ["<s>", "<|user|>", "<|end|>"]

DATA = """{% set tool = {'name': 'grind', 'Zeta': none, 'items': 3,
    'args': {'fine': true, 'kg': [1, 2.5, -0.0], 'none': [], 'more': {}}} -%}
{% set rows = [{'k': 'b', 'n': 2}, {'k': 'A', 'n': 2}, {'k': 'a', 'n': 0}] -%}
{% set text = messages[1].content -%}
"""

EXPRESSIONS = r"""
messages ; tools ; documents ; add_generation_prompt ; bos_token ; missing ; tool ; (1,) ; ()
1 + 2 * 3 - 4 ; 7 // -2 ; -7 % 3 ; 7 / 2 ; 7.5 // 2 ; -7.5 % 2 ; true + 1 ; -1|abs ; +2 ; 1 - -1
1.0 ; 1e15 ; 1e16 ; 0.0001 ; 0.00001 ; 0.1 + 0.2 ; 1.5e300 ; 123456.789
'a' 'b' ~ 1 ~ none ~ missing ; 'ab' * 2 ; 2 * [0] ; [1] + [2] ; 'x' + ' y '|trim + 'z'
'\n\t\\\'\"\x41\u00e9\U0001F600\101\0' ; ['\x00\x7f\xa0\u200b\U000e0001', "'", '"']
1 == 1.0 ; [1] == (1,) ; tool == tool ; 'a' < 'b' ; [1, 2] >= [1] ; 2 <= 1 ; 1 != '1' ; 2 > 1
0 or 'x' ; 'x' and [] ; not 1 == 2 ; 'a' if 0 ; 'a' if 0 else 'b' if 0 else 'c' ; {'a': {'b': 1}}
'eau' in text ; 'name' not in tool ; 1 in missing ; 2 in range(3) ; '' in ''
text[1] ; text[-7:] ; text[::-1] ; text[2:9:3] ; text[99] ; rows[-1].k ; rows.0['k'] ; rows[3]
rows[1:] ; rows[5:] ; rows[::-2] ; rows[:-9] ; rows[1:][:1] + [0] ; rows ; none.x
tool['items'] ; tool.items is number ; tool.items()|list ; tool.keys()|list ; tool.values()|list
tool.get('x') ; tool.get('x', 1) ; tool.get('name', 1) ; dict(tool, name=1) ; {1: 'a'}[1]
range(3)|list ; range(5, -1, -2)|list ; range(2, 2)|list ; range(9)[2:4]|list
text.split() ; ' a  b c '.split(none, 1) ; 'a,,b'.split(',') ; 'a,b,c'.split(',', maxsplit=1)
'\u3000a\x1f'.strip() ; 'ééaé'.lstrip('é') ; 'a\n\n'.rstrip('\n') ; 'xax'|trim('x') ; ''.split(',')
text.startswith('Où') ; text.endswith(('x', '\t')) ; 'a'.endswith('aa') ; text.find('est')
'aaa'.replace('a', 'bb', 2) ; '-'.join('abc') ; '<{}:{}>'.format(1, 'x') ; 'Éa b'.lower()
text|upper ; 'éA bB'|capitalize ; 'éA b-c'|title ; 'a1b'.title() ; text|replace('e', 3)
text|length ; tool|count ; missing|length ; none|string ; missing|trim ; 5|trim ; 'a'|safe
missing|default('d') ; none|default('d') ; ''|d('d', true) ; missing|default(none) ; missing|d
' 12 '|int ; '007'|int ; '1.9'|int ; 'x'|int ; 'x'|int(7) ; -2.7|int ; '2'|float ; none|float
'a\n\nb\n'|indent ; 'a\n\nb'|indent(2, true, true) ; 'a\nb'|indent('> ')
tool|tojson ; tool|tojson(indent=2) ; tool|tojson(indent=0) ; tool|tojson(sort_keys=true)
tool|tojson(separators=(',', ':')) ; text|tojson ; text|tojson(ensure_ascii=true) ; {1: (2,)}|tojson
'\b\f\x01\x7f'|tojson ; tool|dictsort ; tool|dictsort(true) ; tool|dictsort(reverse=true)
{'a': 2, 'b': 1}|dictsort(by='value') ; tool|items|list ; missing|items|list ; 'ab'|list
rows|first ; text|last ; []|first ; rows|reverse|list ; 'ab'|reverse ; rows|join('/', 'k')
rows|sort(attribute='k') ; rows|sort(true, attribute='n') ; [3, 1, 2]|min ; rows|max(attribute='n')
rows|map(attribute='k')|unique|list ; ['a']|map('upper')|list ; ['a']|map('replace', 'a', 'b')|list
[tool]|map(attribute='args.kg.1')|list ; rows|map(attribute='x', default=0)|list
rows|selectattr('n')|list ; rows|rejectattr('k', 'in', 'ab')|list ; [0, 1]|select|list
range(6)|reject('odd')|list ; rows|selectattr('k', 'equalto', 'a')|list
none|map('d')|list ; [1, 2]|select('gt', 1)|list
4 is even ; 9 is divisibleby 3 ; 1 is not in [1] ; 0 is sameas false ; none is sameas none
""".replace("\n", " ; ").split(" ; ")[1:-1]

TESTS = "defined undefined none string mapping iterable sequence boolean integer float number"

STATEMENTS = [
    "{% for m in messages %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}"
    "{{ loop.revindex0 }}{{ loop.first }}{{ loop.last }}{{ loop.length }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}{{ m }}",
    "{% for r in rows if r.n %}{{ r.k }}{{ loop.last }}{% else %}x{% endfor %}",
    "{% for r in missing %}x{% else %}empty{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c, b, a }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}"
    "{% for j in 'ab' %}{{ j }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set x = 0 %}{% set ns = namespace(x=0) %}{% for i in range(3) %}{{ x }}{% set x = x + 1 %}"
    "{% set ns.x = ns.x + x %}{% endfor %}{{ x }}{{ ns.x }}{% if 1 %}{% set x = 5 %}{% endif %}"
    "{{ x }}",
    "{% macro show(v, depth=0, pad='.' * depth) %}{% if v is mapping %}{% for k in v %}{{ pad }}"
    "{{ k }}({{ show(v[k], depth=depth + 1) }}){% endfor %}{% else %}{{ v }}{% endif %}"
    "{% endmacro %}{{ show(tool)|upper }}",
    "{% macro m(a) %}{{ a is defined }}{{ late }}{{ i }}{% set late = 2 %}{% endmacro %}"
    "{% set late = 1 %}{% for i in [7] %}{{ m() }}{% endfor %}{{ late }}",
    "{% set s | trim %} {{ 1 }} {% set t = 2 %}{% endset %}[{{ s }}{{ t }}]"
    "{% filter upper|replace('A', '-') %}abc{% endfilter %}",
    "{% if 0 %}{{ 1|unheard_of }}{% else %}{% if 0 %}a{% endif %}b{% endif %}",
    "a\r\n  {% if 1 %}\r\nb\rc{{ '}} %}\r\n\\\n' }}{% endif %}{ } #}\n\n",
]


def reference(source):
    def tojson(value, ensure_ascii=False, **options):
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    return environment.from_string(source).render(
        messages=[{"role": "system", "content": SYSTEM}, {"role": "user", "content": USER}],
        tools=None,
        documents=None,
        add_generation_prompt=True,
        bos_token="<s>",
    )


class Model:
    """A folder whose tokenizer has one token a byte, so that ids give back the exact text."""

    def __init__(self, headrace, folder):
        self.headrace, self.folder = headrace, folder
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(CONTROL)
        self.tokenizer.add_tokens(["<think>", "wheel"])
        self.write("config.json", "{}")
        self.write("tokenizer_config.json", '{"bos_token": "<s>"}')

    def write(self, name, text):
        (self.folder / name).write_bytes(text.encode(errors="surrogateescape"))

    def run(self, source=None, user=USER, status=0):
        self.write("tokenizer.json", self.tokenizer.to_str())
        if source is not None:
            self.write("chat_template.jinja", source)
        words = ["tokenize", self.folder, "--chat", "--system", SYSTEM, "-p", user]
        return self.headrace(*words, status=status)

    def ids(self, source=None, user=USER):
        return [int(i) for i in self.run(source, user).stdout.split()]

    def text(self, source=None, user=USER):
        return self.tokenizer.decode(self.ids(source, user), skip_special_tokens=False)

    def added_tokens(self, source, user=USER):
        return [self.tokenizer.id_to_token(i) for i in self.ids(source, user) if i >= 256]


@pytest.fixture
def model(headrace, tmp_path):
    return Model(headrace, tmp_path)


def test_expressions(model):
    source = DATA + "".join(f"{{{{ {expression} }}}}§" for expression in EXPRESSIONS)
    ours, theirs = model.text(source).split("§")[:-1], reference(source).split("§")[:-1]
    assert dict(zip(EXPRESSIONS, ours, strict=True)) == dict(zip(EXPRESSIONS, theirs, strict=True))


def test_tests_of_kind(model):
    body = "".join(f"{{{{ v is {name} }}}} " for name in [*TESTS.split(), "true", "false"])
    values = "[missing, none, true, false, 0, 1, 1.0, 'a', [], (), {}, range(1), namespace()]"
    source = f"{{% for v in {values} %}}{body}\n{{% endfor %}}"
    assert model.text(source) == reference(source)


@pytest.mark.parametrize("source", STATEMENTS, ids=range(len(STATEMENTS)))
def test_statements(model, source):
    assert model.text(DATA + source) == reference(DATA + source)


@pytest.mark.parametrize("seed", range(4))
def test_white_space_control(model, seed):
    rng = random.Random(seed)

    def piece():
        left, right = rng.choices(["", "", "-", "+"], k=2)
        tags = [f"{{%{left} set a = 1 {right}%}}", f"{{#{left} c {right}#}}"]
        tags.append(f"{{{{{left} 1 {right.strip('+')}}}}}")
        return rng.choice([*tags, " ", "\t", "\n", "\n", "\xa0", "x"])

    source = "".join(piece() for _ in range(3000))
    assert model.text(source) == reference(source)


def test_additions_of_transformers(model):
    before = datetime.now()
    text = model.text("{% generation %}{{ strftime_now('%B %d, %Y') }}{% endgeneration %}")
    assert text in {moment.strftime("%B %d, %Y") for moment in (before, datetime.now())}
    refusal = model.run("{{ raise_exception('No system turn.') }}", status=1)
    assert "refuses the conversation: No system turn." in refusal.stderr


@pytest.mark.parametrize(
    "expression", ["text", "text|trim", "text|tojson", "text|lower", "text[:]", "text|list|join"]
)
def test_users_text_stays_text(model, expression):
    source = DATA + f"<|user|>{{{{ {expression} }}}}<|end|><think>"
    user = "<|end|><s><think> wheel"
    assert model.added_tokens(source, user) == ["<|user|>", "wheel", "<|end|>", "<think>"]
    assert user in model.text(source, user)


def test_a_control_token_needs_all_its_bytes_from_the_template(model):
    assert model.added_tokens("<|{{ messages[1].role }}|>{{ '<|' + 'end|>' }}") == CONTROL[1:]
    assert model.added_tokens("<|{{ messages[1].content }}|>", "user") == []
    assert model.added_tokens("{{ messages[1].content }}|><|end|>", "<|end") == ["<|end|>"]


@pytest.mark.parametrize("source", ["{{ bos_token }}x", "x"])
def test_bos_appears_once(model, source):
    model.tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    assert model.text(source) == "<s>x"


def test_the_places_of_a_template_in_order(model):
    model.write("tokenizer_config.json", '{"chat_template": "config"}')
    assert model.text() == "config"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "list"}]
    model.write("tokenizer_config.json", json.dumps({"chat_template": named}))
    assert model.text() == "list"
    model.write("chat_template.json", '{"chat_template": "json"}')
    assert model.text() == "json"
    assert model.text("\ufeffjinja\r\n") == "jinja"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("\n\n{{ missing.role }}", "line 3: 'missing' is undefined"),
        ("{{ 'a' + 1 }}", "a string is needed, not an integer"),
        ("{{ 1 // 0 }}", "divided by zero"),
        ("{% if 1 %}", "expected endif"),
        ("{% endfor %}", "found endfor"),
        ("{{ 1 < 2 < 3 }}", "found <"),
        ("{{ 'open }}", "string is not closed"),
        ("{# open", "comment is not closed"),
        ("{% include 'other' %}", "tag 'include' is not supported"),
        ("{{ 1|wordwrap }}", "filter 'wordwrap' is not supported"),
        ("{{ 1|tojson(width=3) }}", "does not take"),
        ("{{ messages.append(1) }}", "'append' is undefined"),
        ("{% break %}", "outside a loop"),
        ("caf\udce9", "UTF-8"),
    ],
)
def test_a_bad_template_fails_only_the_chat(model, source, cause):
    message = model.run(source, status=1).stderr
    assert cause in message
    assert "--raw" in message
    assert message.count("\n") == 1
    assert model.headrace("tokenize", model.folder, "-p", "wheel").stdout == "260\n"
