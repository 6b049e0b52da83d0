"""A damaged or crafted archive gives the same model or a `ValueError`, and causes no large allocation."""

import io
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.file_mutations import mutate_bytes

import rkspaces as rk
from rkspaces.storage.codec import encode_value

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
SAMPLE_FILE = SAVED_DIRECTORY / "format1" / "ridge.rks"
MUTATION_COUNT = 100


def serialize_model(model):
    arrays = {}
    tree = encode_value(model, arrays)
    return repr(tree), [(array.shape, array.dtype, array.tobytes()) for array in arrays.values()]


def load_or_refuse(path):
    try:
        return serialize_model(rk.load(path))
    except ValueError:
        return None


def write_archive(path, replacements, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(SAMPLE_FILE) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in (members | replacements).items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "original", sorted(SAVED_DIRECTORY.glob("*/*.rks")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_mutated_file_gives_same_model_or_value_error(original, tmp_path):
    expected = serialize_model(rk.load(original))
    content = original.read_bytes()
    rng = np.random.default_rng(len(content))
    outcomes = []
    for _ in range(MUTATION_COUNT):
        (tmp_path / "model.rks").write_bytes(mutate_bytes(content, rng))
        outcomes.append(load_or_refuse(tmp_path / "model.rks"))
    assert all(outcome in (None, expected) for outcome in outcomes)
    assert outcomes.count(None) > MUTATION_COUNT / 2


def test_load_verifies_checksum_before_array_header(tmp_path):
    path = tmp_path / "model.rks"
    rk.RKBS(rk.Gaussian()).function(np.arange(5000), np.ones(5000)).save(path)  # longer than one buffered read
    content = path.read_bytes()
    assert b"(5000, 1)" in content
    path.write_bytes(content.replace(b"(5000, 1)", b"(4000, 1)"))
    with pytest.raises(ValueError, match="Bad CRC-32"):
        rk.load(path)


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((10**12, 1), "|V0", "has the dtype"),
        ((10**12, 1), "<U0", "has the dtype"),
        ((0,), [("a", "<f8")], "has the dtype"),
        ((10**9, 1), "<f8", "declares the shape"),
        ((10**30, 1), "<f8", "declares the shape"),
        ((-1, 0), "<f8", "declares the shape"),
        ((0, 10**12), "<f8", "beyond the limit"),
    ],
)
def test_load_checks_declared_layout_before_allocating(shape, dtype, message, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    write_archive(tmp_path / "model.rks", {"array1.npy": header.getvalue()})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            rk.load(tmp_path / "model.rks")
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_load_refuses_compressed_member(tmp_path):
    write_archive(tmp_path / "model.rks", {}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="is compressed"):
        rk.load(tmp_path / "model.rks")


def test_load_refuses_member_larger_than_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.rks", "w") as archive:
        archive.writestr("header.npy", b"")
        archive.filelist[0].file_size = archive.filelist[0].compress_size = 10**7
    with pytest.raises(ValueError, match="more than the file holds"):
        rk.load(tmp_path / "model.rks")


@pytest.mark.filterwarnings("error")
def test_load_refuses_members_at_same_offset(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.rks", "w") as archive:
        archive.writestr("array0.npy", b"")
        archive.writestr("header.npy", b"")
        archive.filelist[0].header_offset = archive.filelist[1].header_offset
    with pytest.raises(ValueError, match="start at the same offset"):
        rk.load(tmp_path / "model.rks")
