"""Choosing a file that is on this machine already, in the real command."""

from tests.support.other_programs import ollama_model, put
from tests.support.terminal import Terminal, wait_for
from thinkchat.core.config import config_path


def test_an_ollama_blob_is_offered_at_first_launch_and_answers_under_its_name(user, hybrid, store):
    manifest = "registry.ollama.ai/library/tiny/1m"
    blob = ollama_model(user / ".ollama/models", manifest, hybrid.read_bytes())
    with Terminal("--threads", 1, "--max-tokens", 2) as terminal:
        terminal.expect("tiny:1m")
        terminal.type("tiny\r")
        wait_for(lambda: config_path().exists() and str(blob) in config_path().read_text())
        terminal.forget()
        terminal.type("hello\r")
        terminal.expect("token limit")
        terminal.expect("tiny:1m")
        assert "sha256" not in terminal.output
        terminal.quit()


def test_a_typed_path_is_completed_and_accepted(user, hybrid):
    model = put(user / "my models/tiny-one.gguf", hybrid.read_bytes())
    put(user / "my models/broken.gguf", b"not a model")
    with Terminal("--threads", 1, size=(200, 30)) as terminal:
        terminal.expect("Pick a GGUF")
        terminal.type("pick\r")
        terminal.expect("Tab completes")
        terminal.type("~/my\t")
        terminal.expect("tiny-one.gguf")
        terminal.forget()
        terminal.type("br\r")
        terminal.expect("GGUF file in " + str(user)[:20])
        terminal.expect("Tab completes")
        assert not config_path().exists()
        terminal.type(f"{model.parent}/ti\t\r")
        wait_for(lambda: config_path().exists() and str(model) in config_path().read_text())
        terminal.quit()
