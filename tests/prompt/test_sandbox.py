import sys
from datetime import date, datetime

import pytest

from thinkchat.prompt import template as template_module
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import SIZE_LIMIT, Template, TemplateRejects
from thinkchat.support.errors import ThinkchatError

HELLO = [{"role": "user", "content": "Hello"}]
limits_memory = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")


def render(source, **options):
    return Template(source).render(HELLO, **options)


@pytest.fixture(autouse=True)
def sandbox_works_afterwards():
    yield
    assert render("{{ messages[0].content }}") == "Hello"


@pytest.mark.parametrize(
    "source",
    [
        "{% include path %}",
        "{% extends path %}",
        "{% import path as secret %}{{ secret }}",
        "{{ lipsum.__globals__['__builtins__'].open(path).read() }}",
        "{{ raise_exception.__globals__.json.codecs.open(path).read() }}",
        "{{ ('{0.__globals__}' | attr('format'))(raise_exception).x.y }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
    ],
)
def test_a_template_cannot_read_files(source, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("swordfish")
    with pytest.raises(ThinkchatError) as caught:
        render(source, variables={"path": str(secret)})
    assert "swordfish" not in str(caught.value)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) > 0 }}",
    ],
)
def test_endless_work_is_stopped(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(template_module, "RENDER_LIMIT_S", 1)
        with pytest.raises(ThinkchatError, match="takes more than 1 s"):
            render(source)


@limits_memory
@pytest.mark.parametrize("source", ["{{ 'x' * 10**10 }}", "{{ ([0] * 10**9) | length }}"])
def test_memory_bombs_are_refused(source):
    with pytest.raises(ThinkchatError, match="needs more than 512 MiB"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% if true %}" * 150 + "{% endif %}" * 150,
        "{% for a in [1] %}" * 30 + "{% endfor %}" * 30,
    ],
    ids=["recursion", "brackets", "conditions", "loops"],
)
def test_deep_nesting_is_refused(source):
    with pytest.raises(ThinkchatError, match="nested too deeply"):
        render(source)


def test_huge_output_is_refused():
    with pytest.raises(ThinkchatError, match="writes more than"):
        render("{{ messages[0].content * 8000000 }}")


def test_a_huge_template_is_refused(tmp_path):
    path = tmp_path / "huge.jinja"
    path.write_text("x" * (SIZE_LIMIT + 1))
    with pytest.raises(ThinkchatError, match="limit of 1 MB"):
        Template.from_file(path)
    with pytest.raises(ThinkchatError, match="limit of 1 MB"):
        Template(path.read_text())


def test_a_syntax_error_names_its_line():
    with pytest.raises(ThinkchatError, match="syntax error on line 2"):
        PromptBuilder(Template("fine\n{% if %}"))


def test_a_templates_own_refusal_is_shown():
    with pytest.raises(TemplateRejects, match="No system role"):
        render("{{ raise_exception('No system role') }}")


def test_one_render_leaves_nothing_for_the_next():
    source = "{{ messages.append(1) or '' }}{{ messages | length }}"
    assert [render(source), render(source)] == ["2", "2"]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1, 2] | tojson(separators=(',', ':')) }}", "[1,2]"),
        ("{{ 'é' | tojson(true) }}", r'"\u00e9"'),
        ("{{ ['é'] | tojson(false, 1) }}", '[\n "é"\n]'),
        (
            "{% for m in messages %}{% set m.content = 1 %}{% endfor %}{{ messages[0].content }}",
            "1",
        ),
        ("{% set m = messages[0] %}{% set m.role %}a{% endset %}{{ messages[0].role }}", "a"),
        ("{{ pad_token is defined }}", "False"),
        ("{{ strftime_now('%Y-%m-%d %H:%M') }}", "2001-02-03 00:00"),
        ("{{ unknown }}{{ tools is defined }}", "False"),
    ],
)
def test_the_environment_is_the_one_that_templates_assume(source, text):
    assert render(source, day=date(2001, 2, 3)) == text


def test_a_template_is_given_the_pad_token_and_the_time():
    template = Template("{{ pad_token }}{{ strftime_now('%H:%M') }}", pad="<pad>")
    assert template.render(HELLO, day=datetime(2001, 2, 3, 4, 5)) == "<pad>04:05"


def test_only_data_can_be_assigned_to():
    with pytest.raises(TemplateRejects, match="non-namespace"):
        render("{% set raise_exception.x = 1 %}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_is_the_same_template(encoding, tmp_path):
    path = tmp_path / "windows.jinja"
    path.write_bytes("é\r\n{{ 1 }}".encode(encoding))
    assert Template.from_file(path).source == "é\n{{ 1 }}"
