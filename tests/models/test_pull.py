import shutil
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests.models.samples import gguf_bytes, weights_repo
from thinkchat.models import catalogue
from thinkchat.models.header import read_header
from thinkchat.models.names import quant_in
from thinkchat.models.pull import pull, pull_default
from thinkchat.support.errors import ThinkchatError

REPO, FILE = "acme/Tiny-GGUF", "tiny-Q4_0.gguf"
MODEL = gguf_bytes(values=200_000)


class CancelledError(Exception):
    pass


def ignore(progress):
    return None


def cancel_midway(progress):
    if progress.done:
        raise CancelledError


def named(*names):
    return {name: gguf_bytes(name) for name in names}


@pytest.fixture(autouse=True)
def served(hub):
    hub.repos[REPO] = {FILE: MODEL}


def test_pulls_in_silence_and_only_once(hub, capfd):
    seen = []
    path = pull(REPO, None, seen.append)
    assert path.read_bytes() == MODEL
    assert seen[-1].done == seen[-1].total == len(MODEL)
    assert [each.done for each in seen] == sorted(each.done for each in seen)
    assert catalogue.unfinished() == []
    hub.requests = 0
    for spelling in (REPO.lower(), f"{REPO}:q4_0", f"https://huggingface.co/{REPO}"):
        assert pull(spelling, None, ignore) == path
    assert hub.requests == 0
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("Qwen3-4B-Q4_K_M", "Q4_K_M"),
        ("llama-2-7b.q8_0", "Q8_0"),
        ("m-UD-IQ2_XXS", "UD-IQ2_XXS"),
        ("m_q4_0_instruct", "Q4_0"),
        ("m-UD-Q4_K_XL", "UD-Q4_K_XL"),
        ("m-NVFP4", "NVFP4"),
        ("m-f8_e4m3", "F8_E4M3"),
        ("m-MXFP4_MOE", "MXFP4"),
        ("m-bf16", "BF16"),
        ("m-fp16", "F16"),
        ("QwQ-32B", None),
    ],
)
def test_quantisation_in_a_file_name(name, quant):
    assert quant_in(name) == quant


@pytest.mark.parametrize(
    ("quant", "chosen"), [(None, "m-Q8_0.gguf"), ("q4_k_m", "m-Q4_K_M.gguf"), ("F16", "m-f16.gguf")]
)
def test_chooses_one_file(hub, quant, chosen):
    hub.repos[REPO] = named("mmproj-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-f16.gguf")
    assert read_header(pull(REPO, quant, ignore)).name == chosen
    assert hub.downloaded() == {chosen}


def test_a_large_model_comes_at_four_bits(hub, monkeypatch):
    monkeypatch.setattr("thinkchat.models.pull._SMALL_Q8_BYTES", 100)
    hub.repos[REPO] = named("m-Q2_K.gguf", "m-Q8_0.gguf", "m-Q4_K_M.gguf")
    assert pull(REPO, None, ignore).name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        ("UD-IQ1_S Q8_0 UD-Q4_K_XL UD-Q4_K_M UD-Q4_K_S", "UD-Q4_K_M"),
        ("UD-IQ1_S Q8_0 UD-Q4_K_XL", "UD-Q4_K_XL"),
        ("UD-IQ1_S UD-Q2_K_XL UD-Q5_K_XL BF16", "UD-Q5_K_XL"),
        ("IQ1_S Q3_K_M", "Q3_K_M"),
        ("BF16 F8_E4M3 NVFP4 Q2_K", "NVFP4"),
        ("BF16 F8_E4M3", "F8_E4M3"),
    ],
)
def test_newer_quantisations_are_ranked(hub, monkeypatch, offered, chosen):
    monkeypatch.setattr("thinkchat.models.pull._SMALL_Q8_BYTES", 100)
    hub.repos[REPO] = named(*(f"m-{label}.gguf" for label in offered.split()))
    path = pull(REPO, None, ignore)
    assert (path.parent.name, path.name) == (chosen, f"m-{chosen}.gguf")


@pytest.mark.parametrize(
    "beside",
    [
        "mtp-m-Q4_0.gguf",
        "MTP/mtp-m-Q4_0.gguf",
        "dspark-m-Q4_0.gguf",
        "dflash-m-Q8_0.gguf",
        "m-eagle3-Q4_0.gguf",
        "imatrix_unsloth.gguf",
        "m-imatrix-Q8_0.gguf",
    ],
)
def test_a_file_that_only_helps_a_model_is_left_out(hub, beside):
    hub.repos[REPO] = named(beside, "m-MTP-Q6_K.gguf")
    with pytest.raises(ThinkchatError, match=r"It has: Q6_K\.$"):
        pull(REPO, "Q4_0", ignore)
    assert pull(REPO, None, ignore).name == "m-MTP-Q6_K.gguf"


def test_a_whole_model_may_be_named_after_its_imatrix(hub):
    hub.repos[REPO] = named("imatrix.gguf", "m-imatrix-Q4_K_M.gguf")
    assert pull(REPO, None, ignore).name == "m-imatrix-Q4_K_M.gguf"


@pytest.mark.parametrize(
    "facts",
    [
        {"describe": lambda writer: writer.add_type("adapter")},
        *({"architecture": draft} for draft in ("dflash", "eagle3", "gemma4-assistant")),
    ],
)
def test_a_file_that_turns_out_to_be_no_model_is_not_installed(hub, facts):
    hub.repos[REPO] = {FILE: gguf_bytes(**facts)}
    with pytest.raises(ThinkchatError, match="writes no text"):
        pull(REPO, None, ignore)
    assert catalogue.installed() == catalogue.unfinished() == []


@pytest.mark.parametrize("passing", [0, 2], ids=["listing", "file"])
@pytest.mark.parametrize("limit", [{"RateLimit": '"api";r=0;t=1'}, {"Retry-After": "1"}])
def test_a_rate_limit_is_waited_out(hub, passing, limit):
    hub.limits, seen = [None] * passing + [limit], []
    assert pull(REPO, None, seen.append).read_bytes() == MODEL
    assert "The hub is limiting requests: waiting 1 s" in {each.stage for each in seen}


@pytest.mark.parametrize(
    ("limits", "when"),
    [([{}] * 3, "later"), ([None, None, {"Retry-After": "3600"}], "in 3600 seconds")],
)
def test_a_rate_limit_that_lasts_is_named(hub, limits, when):
    hub.limits = list(limits)
    with pytest.raises(ThinkchatError, match=f"limiting requests.*again {when}.*HF_TOKEN"):
        pull(REPO, None, ignore)


def test_a_very_large_file_comes_through_the_hubs_client(hub, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", len(MODEL) - 1)
    hub.faults[FILE] = [404, "flip"]
    for message in ("client could not fetch", "damaged"):
        with pytest.raises(ThinkchatError, match=message):
            pull(REPO, None, ignore)
    assert pull(REPO, None, ignore).read_bytes() == MODEL
    assert hub.heads == [FILE] * 3
    assert catalogue.unfinished() == []
    assert capfd.readouterr() == ("", "")


def test_a_split_model_appears_only_when_all_parts_are_there(hub):
    parts = [f"Q4_0/m-Q4_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.repos[REPO] = named(*parts)
    hub.faults[parts[1]] = [500] * 3
    with pytest.raises(ThinkchatError, match="Pull again to resume"):
        pull(REPO, None, ignore)
    assert catalogue.installed() == []
    path = pull(REPO, None, ignore)
    assert read_header(path).name == parts[0]
    assert len(list(path.parent.iterdir())) == 2
    assert hub.downloads.count((parts[0], 0)) == 1


@pytest.mark.parametrize(
    ("repo", "quant", "files", "message"),
    [
        ("tiny", None, {}, "OWNER/NAME"),
        ("../up", None, {}, "OWNER/NAME"),
        ("acme/Absent", None, {}, "does not serve acme/Absent"),
        (f"{REPO}:Q4_0", "Q8_0", {}, "one quantisation"),
        (REPO, "Q6_K", {FILE: MODEL}, "no Q6_K file. It has: Q4_0"),
        (REPO, None, {"README.md": b"hello"}, "neither"),
        (REPO, None, {f"../{FILE}": MODEL}, "neither"),
        (REPO, None, {FILE: b"<html>"}, "not a GGUF"),
    ],
)
def test_refusals_leave_nothing(hub, repo, quant, files, message):
    hub.repos[REPO] = files
    with pytest.raises(ThinkchatError, match=message):
        pull(repo, quant, ignore)
    assert catalogue.installed() == catalogue.unfinished() == []


def test_a_cancelled_pull_resumes_where_it_stopped(hub):
    with pytest.raises(CancelledError):
        pull(REPO, None, cancel_midway)
    assert catalogue.installed() == []
    (left,) = catalogue.unfinished()
    assert 0 < left.size < len(MODEL)
    assert pull(REPO, None, ignore).read_bytes() == MODEL
    assert hub.downloads == [(FILE, 0), (FILE, left.size)]


def test_a_file_that_changed_meanwhile_starts_again(hub):
    with pytest.raises(CancelledError):
        pull(REPO, None, cancel_midway)
    hub.repos[REPO] = {FILE: gguf_bytes("newer", 200_000)}
    assert read_header(pull(REPO, None, ignore)).name == "newer"
    assert catalogue.unfinished() == []


@pytest.mark.parametrize("faults", [["cut"] * 5, [503, 429], ["cut", "whole"]])
def test_passing_faults_are_ridden_out(hub, faults):
    hub.faults[FILE] = list(faults)
    assert pull(REPO, None, ignore).read_bytes() == MODEL
    assert hub.faults[FILE] == []


def test_a_wrong_checksum_discards_the_file(hub):
    hub.faults[FILE] = ["flip"]
    with pytest.raises(ThinkchatError, match="damaged"):
        pull(REPO, None, ignore)
    assert pull(REPO, None, ignore).read_bytes() == MODEL


def test_a_hub_that_is_down(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ThinkchatError, match="Cannot reach the model hub"):
        pull_default(ignore)


@pytest.mark.parametrize("files", [{FILE: MODEL}, weights_repo()], ids=["gguf", "weights"])
def test_a_full_disk_is_noticed_before_the_download(hub, monkeypatch, files):
    hub.repos[REPO] = files
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500_000))
    with pytest.raises(ThinkchatError, match=r"of free space.* has 500 kB"):
        pull(REPO, None, ignore)
    assert all(path.endswith(".json") for path in hub.downloaded())


def test_a_second_pull_waits_for_the_first(hub):
    folder = catalogue.partial_folder(REPO)
    folder.parent.mkdir(parents=True)
    first, waited = FileLock(f"{folder}.lock"), []

    def release_when_waiting(progress):
        if progress.stage.startswith("Waiting"):
            waited.append(list(hub.downloads))
            first.release()

    first.acquire()
    assert pull(REPO, None, release_when_waiting).exists()
    assert waited == [[]]


def test_the_default_is_ready_made_when_served(hub):
    hub.repos[catalogue.DEFAULT_GGUF_REPO] = named("s-Q8_0.gguf", "s-Q4_K_M.gguf")
    path = pull_default(ignore)
    assert path.name == "s-Q4_K_M.gguf"
    hub.requests = 0
    assert pull_default(ignore) == catalogue.default_installed() == path
    assert hub.requests == 0


@pytest.mark.parametrize("listed", [False, True])
def test_the_default_is_converted_otherwise(hub, listed):
    if listed:
        hub.repos[catalogue.DEFAULT_GGUF_REPO] = {FILE: MODEL}
        hub.faults[FILE] = [403]
    hub.repos[catalogue.DEFAULT_WEIGHTS_REPO] = weights_repo({"model_type": "smollm3"})
    assert pull_default(ignore).name == "SmolLM3-3B-Q4_0.gguf"
