"""Model files and pickles hold the whole model, and a file that is not one is refused with the cause."""

import copy
import io
import json
import os
import pickle
import stat
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.saved_models import MODELS, QUERIES, X, Y, get_queries

import rkspaces as rk

every_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def path(tmp_path):
    MODELS["ridge"]().save(tmp_path / "model.rks")
    return tmp_path / "model.rks"


def rewrite_file(path, change=None, **arrays):
    with np.load(path) as archive:
        content = dict(archive)
    header = json.loads(content["header"].tobytes())
    if change:
        change(header)
    with open(path, "wb") as file:
        np.savez(file, **content | arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def copy_through_file(f, directory):
    f.save(directory / "f")
    return rk.load(directory / "f")


@every_model
@pytest.mark.parametrize(
    "copy_model", [copy_through_file, lambda f, _: pickle.loads(pickle.dumps(f)), lambda f, _: copy.deepcopy(f)]
)
def test_copy_equals_original_model(name, copy_model, tmp_path):
    f = MODELS[name]()
    g = copy_model(f, tmp_path)
    assert (type(g), g.kernel, repr(g), g.columns, g.reg) == (type(f), f.kernel, repr(f), f.columns, f.reg)
    assert_array_equal(g(get_queries(f)), f(get_queries(f)))
    assert_array_equal(g.support, f.support)
    assert isinstance(f, rk.NeighborFunction | rk.DualFunction) or g.norm() == f.norm()
    assert not g.coef.flags.writeable


@pytest.mark.parametrize("name", ["ridge", "process"])
def test_loaded_ridge_fit_supports_std_and_update(name, tmp_path):
    f = MODELS[name]()
    g = copy_through_file(f, tmp_path)
    assert_allclose(g.std(QUERIES), f.std(QUERIES), rtol=1e-7)
    assert_allclose(g.update(X[:3] + 0.1, Y[:3])(QUERIES), f.update(X[:3] + 0.1, Y[:3])(QUERIES), atol=1e-8)


def test_save_omits_factorization(tmp_path):
    points = np.random.default_rng(0).normal(size=(500, 2))
    f = rk.RKHS(rk.Gaussian()).fit(points, points, 1e-3)
    f.std(points[:2])
    f.save(tmp_path / "f")
    assert max((tmp_path / "f").stat().st_size, len(pickle.dumps(f))) < 30_000


def test_threads_and_processes_predict_identically():
    f = MODELS["sparse"]()
    queries = np.random.default_rng(0).uniform(size=(100_000, 2))
    expected = f(queries)
    for pool in ThreadPoolExecutor(2), ProcessPoolExecutor(1, get_context("spawn")):
        with pool:
            for values in pool.map(f, [queries] * 2, timeout=120):
                assert_array_equal(values, expected)


@pytest.mark.parametrize(
    "kernel", [rk.Custom(lambda x, z: x @ z.T), rk.Gaussian() + rk.Features(np.sin)], ids=["custom", "features"]
)
def test_save_refuses_python_code_and_keeps_old_file(kernel, path):
    before = path.read_bytes()
    with pytest.raises(ValueError, match="Python code.*Use pickle"):
        rk.RKHS(kernel).fit(X, Y, 0.1).save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_failed_save_keeps_old_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        MODELS["sparse"]().save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_load_reports_truncation_at_any_length(path):
    content = path.read_bytes()
    for length in range(0, len(content), 97):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            rk.load(path)


def test_load_never_returns_other_model_after_bit_flip(path):
    content = path.read_bytes()
    expected = rk.load(path)(QUERIES)
    refusal_count = 0
    for offset in np.random.default_rng(0).choice(len(content), 300):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        try:
            assert_array_equal(rk.load(path)(QUERIES), expected)
        except ValueError:
            refusal_count += 1
    assert refusal_count > 200


def test_load_reports_foreign_file(path):
    arrays = io.BytesIO()
    archive = io.BytesIO()
    np.savez(arrays, header=np.arange(3.0))
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("notes.txt", "text")
    for content in pickle.dumps(MODELS["ridge"]()), b"x,y\n1,2\n", arrays.getvalue(), archive.getvalue():
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not an rkspaces model file"):
            rk.load(path)


def test_load_reports_newer_format(path):
    rewrite_file(path, lambda header: header.update(version=99))
    with pytest.raises(ValueError, match="format 99, newer.*upgrade"):
        rk.load(path)


def test_load_refuses_unknown_class_and_pickled_array(path):
    rewrite_file(path, lambda header: header["model"].update({"class": "Counter"}))
    with pytest.raises(ValueError, match="unknown class 'Counter'"):
        rk.load(path)
    rewrite_file(path, lambda header: header["model"].update({"class": "RKHSFunction"}), array0=np.array([{}], object))
    with pytest.raises(ValueError, match="damaged.*[Oo]bject arrays"):
        rk.load(path)


def test_load_refuses_inconsistent_arrays(path):
    rewrite_file(path, lambda header: header["model"]["fields"].update(coef={"array": "short"}), short=np.ones((3, 2)))
    with pytest.raises(ValueError, match="damaged: coef has shape"):
        rk.load(path)


def test_save_preserves_file_mode(path):
    path.chmod(0o600)
    mode = path.stat().st_mode
    MODELS["flat"]().save(path)
    assert path.stat().st_mode == mode


needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file types and owners")


@needs_posix
def test_save_refuses_special_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        MODELS["flat"]().save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_save_refuses_read_only_file(path):
    content = path.read_bytes()
    path.chmod(0o444)
    if os.access(path, os.W_OK):
        pytest.skip("this user may write to any file")
    with pytest.raises(PermissionError, match="read-only"):
        MODELS["flat"]().save(path)
    assert path.read_bytes() == content


@needs_posix
def test_save_preserves_owner_and_group(path):
    if os.geteuid():
        pytest.skip("only root may change the owner of a file")
    os.chown(path, 1234, 5678)
    MODELS["flat"]().save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@needs_posix
def test_save_flushes_file_and_then_directory(path, monkeypatch):
    flushed_types = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed_types.append(stat.S_IFMT(os.fstat(descriptor).st_mode)))
    MODELS["flat"]().save(path)
    assert flushed_types == [stat.S_IFREG, stat.S_IFDIR]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(p=0), "p is 0.0"),
        (
            lambda fields: fields["report"]["fields"]["validation"]["fields"].update(errors={"array": "empty"}),
            r"\(0,\)",
        ),
    ],
)
def test_load_refuses_invalid_sparse_fields(path, change, message):
    MODELS["sparse"]().save(path)
    rewrite_file(path, lambda header: change(header["model"]["fields"]), empty=np.empty(0))
    with pytest.raises(ValueError, match=message):
        rk.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(version="1"), "format version is '1'"),
        (lambda header: header["model"]["fields"].pop("reg"), r"lacks the fields \['reg'\]"),
        (lambda header: header["model"]["fields"].update(rank=1), r"unknown fields \['rank'\].*upgrade"),
        (lambda header: header["model"]["fields"].update(flat="no"), "flat has the type str"),
        (lambda header: header["model"]["fields"].update(output_names=["a"]), "output_names is .* 2 labels"),
        (lambda header: header["model"]["fields"].update(date_columns=[2]), "date_columns is .* below 2"),
        (lambda header: header["model"]["fields"].update(coef=header["model"]["fields"]["centers"]), "twice"),
        (lambda header: header["model"]["fields"].update(reg=json.loads("[" * 200 + "]" * 200)), "100 levels deep"),
        (lambda header: header.update(padding=" " * 2**24), "the limit is 16,777,216"),
    ],
)
def test_load_refuses_invalid_header(path, change, message):
    rewrite_file(path, change)
    with pytest.raises(ValueError, match=message):
        rk.load(path)
