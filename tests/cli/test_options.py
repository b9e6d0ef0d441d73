import click
import pytest
from click.testing import CliRunner

from tests.backends.remote.support import RAW
from tests.support.chatting import as_json, scripted_model, thinkchat, thinks_then_answers
from thinkchat.cli import options
from thinkchat.cli.main import cli
from thinkchat.core.config import config_path
from thinkchat.core.settings import Sampling, Source
from thinkchat.generate.presets import PresetLibrary
from thinkchat.models.catalogue import models_folder
from thinkchat.store.conversations import Store
from thinkchat.support.files import write_text

SAMPLING = "--top-p .5 --top-k 0 --min-p 0 --repeat-penalty 1.1 --presence-penalty -1".split()  # noqa: SIM905
SAMPLED = Sampling(top_p=0.5, top_k=0, min_p=0, repeat_penalty=1.1, presence_penalty=-1)
SPECIFIC = 'markers = ["<a>", "</a>"]\nkv_cache = "q8_0"\ntemplate_args = { x = 1, y = 2 }\n'
ALL = ["markers", "template_args", "kv_cache"]


def chosen(*arguments):
    @click.command()
    @options.backend
    @options.chat
    def command(**values):
        return options.Choices(values).defaults

    return command(list(arguments), standalone_mode=False)


@pytest.mark.parametrize(
    ("value", "spelled"),
    [
        ("high", '"high"'),
        ("false", "false"),
        ("False", "false"),
        ("3", "3"),
        ('"3"', '"3"'),
        ('{"b":1,"a":null}', '{"b": 1, "a": null}'),
        ("a=b", '"a=b"'),
        ("NaN", '"NaN"'),
        ("1e999", '"1e999"'),
        ("", '""'),
    ],
)
def test_a_template_argument_is_json_or_else_text(value, spelled):
    source = chosen("--template-arg", "z=0", "--template-arg", f"k={value}").source
    assert source.template_args == f'{{"k": {spelled}, "z": 0}}'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--template-arg", "high"], "KEY=VALUE"),
        (["--markers", "<r>", "--close"], "takes two markers"),
        (["--template-arg", "=1"], "KEY=VALUE"),
        (["--markers", " ", "</a>"], "blank"),
        (["--markers", "<a>"], "2 arguments"),
        (["--kv-cache", "q8"], "q8_0"),
        (["--top-p", "nan"], "must be a number"),
        (["--presence-penalty", "3"], "range"),
    ],
)
def test_a_wrong_option_is_named(arguments, message):
    with pytest.raises(click.UsageError, match=message):
        chosen(*arguments)


def test_options_change_single_arguments_of_the_config():
    write_text(config_path(), SPECIFIC)
    source = chosen("--template-arg", "y=3", "--markers", "[", "]", "--kv-cache", "f16").source
    assert source == Source(markers=("[", "]"), kv_cache="f16", template_args='{"x": 1, "y": 3}')


@pytest.mark.parametrize(
    ("config", "arguments", "kept", "notice"),
    [
        ('model = "one"', [], ALL, ""),
        ('model = "one"', ["--model", "ONE.gguf"], ALL, ""),
        ('model = "one"', ["--model", "two"], [], "Not using markers, template_args, kv_cache"),
        ('model = "one"', ["--url", "localhost:1"], [], "Not using"),
        ('model = "one"', ["-m", "two", "--markers", "[", "]"], ["markers"], "Not using templ"),
        ('url = "localhost:1"\nmodel = "a"', ["--url", "localhost:1"], ALL, ""),
        ('url = "localhost:1"\nmodel = "a"', ["--model", "b"], [], "Not using"),
        ('url = "localhost:1"', ["--url", "localhost:2"], [], "Not using"),
        ('url = "localhost:1"', ["--model", "b"], ALL, "which names no model"),
        ("", ["--url", "localhost:1"], ALL, "which names no model"),
        ("", ["--model", "three"], ALL, "which names no model"),
    ],
)
def test_what_belongs_to_a_model_does_not_follow_in_silence(
    config, arguments, kept, notice, capsys
):
    for name in ("one", "two"):
        write_text(models_folder() / f"{name}.gguf", "")
    write_text(config_path(), SPECIFIC + config)
    assert chosen(*arguments).source.model_specific == kept
    said = capsys.readouterr().err
    assert notice in said if notice else not said


def test_a_conversation_keeps_them_until_its_model_changes():
    named = "--markers", "<think>", "</think>", "--template-arg", "x=1", "--kv-cache", "q8_0"
    with scripted_model(thinks_then_answers("Hm.", "Done")) as server:
        as_json("ask", "One", "--url", server.url, "--model", "m", *named, *SAMPLING)
        said = thinkchat("ask", "Two", "-c", "--json", "--template-arg", "y=2").stderr
        assert said == "The server's chat template has no variable named x or y.\n"
        kept = Store().find(None).settings
        moved = thinkchat("ask", "Three", "-c", "--model", "other")
    assert kept.source.markers == ("<think>", "</think>")
    assert (kept.source.template_args, kept.source.kv_cache) == ('{"x": 1, "y": 2}', "q8_0")
    assert kept.sampling == SAMPLED
    sent = server.bodies(RAW)[-1]
    assert [sent[name] for name in ("top_p", "top_k", "presence_penalty")] == [0.5, 0, -1]
    assert moved.stderr.count("Not using markers, template_args, kv_cache from the conv") == 1
    assert Store().find(None).settings.source.model_specific == []


@pytest.mark.parametrize("name", [None, "ask", "serve", "compare", "sweep", "tune"])
def test_every_command_that_generates_takes_the_sampling_options(name):
    command = cli.get_command(click.Context(cli), name) if name else cli
    assert {each.name for each in command.params} >= {*Sampling.__struct_fields__, *ALL}


def test_a_preset_is_saved_with_its_sampling():
    run = CliRunner().invoke
    assert run(cli, ["presets", "add", "a", *SAMPLING]).exit_code == 0
    assert run(cli, ["presets", "add", "b", "-p", "a", "--close", "--top-k", "7"]).exit_code == 0
    assert PresetLibrary().get("a").sampling == SAMPLED
    assert PresetLibrary().get("b").sampling == SAMPLED.replace(top_k=7)


@pytest.mark.parametrize("option", ["--model", "--template"])
def test_a_path_in_the_home_of_no_user_is_only_a_missing_file(option):
    done = thinkchat("prompt", "Hi", option, "~nobody-at-all/a.gguf", status=1)
    assert done.stderr.startswith("thinkchat: ")
    assert "~nobody-at-all/a.gguf" in done.stderr
