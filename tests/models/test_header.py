import struct
import subprocess
import sys

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.samples import gguf_bytes
from thinkchat.core.settings import Sampling
from thinkchat.models.header import BLOCK_SIZES, Header, read_header
from thinkchat.support.errors import ThinkchatError


def describe(writer):
    writer.add_block_count(3)
    writer.add_context_length(512)
    writer.add_token_list(["a", "<s>", "<｜end｜>"])
    writer.add_token_types([1, 3, 3])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template("{{ messages }}")
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(7.0)


WHOLE = gguf_bytes(values=8, describe=describe)


def read(folder, data):
    (folder / "model.gguf").write_bytes(data)
    return read_header(folder / "model.gguf")


def test_reads_the_metadata_and_leaves_out_a_senseless_default(tmp_path):
    sampling = Sampling(temperature=0.6, top_k=20)
    expected = Header("llama", "sample", "{{ messages }}", "<s>", "<｜end｜>", 3, 512, sampling)
    assert read(tmp_path, WHOLE) == expected


def test_absent_keys(tmp_path):
    expected = Header("llama", "sample", None, "", "", None, None, Sampling())
    assert read(tmp_path, gguf_bytes()) == expected


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(ThinkchatError, match="no model file"):
        read_header(tmp_path / "absent.gguf")
    with pytest.raises(ThinkchatError, match="not a file"):
        read_header(tmp_path)


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>"])
def test_other_files_are_not_gguf(tmp_path, data):
    with pytest.raises(ThinkchatError, match="not a GGUF"):
        read(tmp_path, data)


def test_every_cut_is_truncation(tmp_path):
    for length in range(4, len(WHOLE)):
        with pytest.raises(ThinkchatError, match="truncated"):
            read(tmp_path, WHOLE[:length])


def test_a_missing_part_is_named(tmp_path):
    (tmp_path / "m-00001-of-00002.gguf").write_bytes(WHOLE)
    with pytest.raises(ThinkchatError, match="m-00002-of-00002"):
        read_header(tmp_path / "m-00001-of-00002.gguf")


@pytest.mark.parametrize(
    "body",
    [
        struct.pack("<QQ", 2**63, 0),
        struct.pack("<QQ", 0, 2**63),
        struct.pack("<QQQ", 0, 1, 2**64 - 1),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 2**62),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 4, 2**62),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 9, 1),
        struct.pack("<QQQIIQQ", 0, 1, 0, 9, 8, 2, 2**64 - 1),
        struct.pack("<QQQI", 1, 0, 0, 2**32 - 1),
    ],
)
def test_absurd_counts_are_refused(tmp_path, body):
    with pytest.raises(ThinkchatError, match=r"damaged|truncated"):
        read(tmp_path, b"GGUF\3\0\0\0" + body + bytes(1000))


@given(at=st.integers(0, len(WHOLE) - 1), noise=st.binary(min_size=1, max_size=8))
def test_damage_gives_a_header_or_a_message(tmp_path_factory, at, noise):
    try:
        header = read(tmp_path_factory.getbasetemp(), WHOLE[:at] + noise + WHOLE[at + len(noise) :])
    except ThinkchatError as error:
        assert "model.gguf" in str(error)
    else:
        assert header.architecture


@pytest.mark.parametrize("kind", [42, 43, 999])
def test_a_new_tensor_type_is_left_to_the_engine(tmp_path, kind):
    tensor = b"weight" + struct.pack("<IQ", 1, 1024)
    data = gguf_bytes().replace(tensor + bytes(4), tensor + struct.pack("<I", kind))
    assert data != gguf_bytes()
    assert read(tmp_path, data).shape.weights == 4096


def test_block_sizes_agree_with_the_gguf_package():
    known = {kind: size for kind, size in BLOCK_SIZES.items() if kind in gguf.GGML_QUANT_SIZES}
    assert {kind: gguf.GGML_QUANT_SIZES[kind] for kind in known} == known
    assert BLOCK_SIZES.keys() - known.keys() <= {42, 43}  # The engine is newer than that package.


def test_start_up_loads_no_heavy_library():
    code = (
        "import sys, thinkchat.models.header, thinkchat.models.catalogue, thinkchat.cli.models;"
        "print(sys.modules.keys() & {'numpy', 'gguf', 'huggingface_hub', 'llama_cpp', 'rich'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
