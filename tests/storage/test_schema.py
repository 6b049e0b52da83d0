"""Files of every format open with the same values, and the registry covers every class that can be stored."""

import dataclasses
import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.saved_models import MODELS, Y_MISSING, X, Y, compute_answers

import rkspaces as rk
from rkspaces.records import STORABLE_CLASSES, Storable
from rkspaces.storage.codec import get_field_names
from rkspaces.storage.schema import MIGRATIONS, STORED_FIELDS, VERSION

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
"""Never regenerate these files: each later format must read them, and adds a directory of its own."""

SAVED_FILES = sorted(SAVED_DIRECTORY.glob("*/*.rks"))


def test_schema_has_saved_files_and_migration_for_each_format():
    assert {path.parent.name for path in SAVED_FILES} == {f"format{version + 1}" for version in range(VERSION)}
    assert {path.stem for path in SAVED_FILES} == MODELS.keys()
    assert list(MIGRATIONS) == list(range(1, VERSION))


@pytest.mark.parametrize("path", SAVED_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_saved_file_gives_recorded_values(path):
    f = rk.load(path)
    expected = json.loads(path.with_name("expected.json").read_text("utf-8"))[path.stem]
    assert repr(f) == expected["repr"].replace("centres", "centers", 1)  # the spelling of release 0.1.0
    answers = compute_answers(f, int(path.parent.name.removeprefix("format")))
    for quantity, answer in answers.items():
        assert_allclose(answer, expected[quantity], rtol=1e-6, atol=1e-9, err_msg=quantity)
    assert answers.keys() | {"repr"} == expected.keys()


def read_model_tree(path):
    """Return the JSON tree of a model file, with each array in place of its name, and the format version."""
    with np.load(path) as archive:

        def insert_array(node):
            return archive[node["array"]].tolist() if "array" in node else node

        header = json.loads(archive["header"].tobytes(), object_hook=insert_array)
    return header["model"], header["version"]


@pytest.mark.parametrize("path", sorted(SAVED_DIRECTORY.glob("format1/*.rks")), ids=lambda path: path.stem)
def test_migration_from_format_1_keeps_every_field(path, tmp_path):
    rk.load(path).save(tmp_path / "migrated.rks")
    original, original_version = read_model_tree(path)
    migrated, version = read_model_tree(tmp_path / "migrated.rks")
    assert (original_version, version) == (1, VERSION)
    assert (migrated["fields"]["output_names"], migrated["fields"]["date_columns"]) == (None, [])
    assert_contains_tree(migrated, original)


def assert_contains_tree(actual, expected):
    """Assert equality, except that `actual` may have further fields."""
    if isinstance(expected, dict):
        for key, child in expected.items():
            assert_contains_tree(actual[key], child)
    elif isinstance(expected, list):
        for actual_child, child in zip(actual, expected, strict=True):
            assert_contains_tree(actual_child, child)
    else:
        assert actual == expected or (np.isnan(actual) and np.isnan(expected))


def iterate_objects(node):
    """Yield the class name and the fields of each object in a JSON tree."""
    if isinstance(node, dict) and "class" in node:
        yield node["class"], node["fields"]
        node = list(node["fields"].values())
    if isinstance(node, list):
        for child in node:
            yield from iterate_objects(child)


def test_saved_files_use_every_class_and_field():
    """Require a value other than null or false for each field, in the class that declares it or in a subclass."""
    class_names = set()
    used_fields = set()
    for path in SAVED_FILES:
        for class_name, fields in iterate_objects(read_model_tree(path)[0]):
            class_names.add(class_name)
            names = get_field_names(STORABLE_CLASSES[class_name])
            for key, value in fields.items():
                if value is not None and value is not False:
                    used_fields.add(STORABLE_CLASSES[class_name].__dataclass_fields__[names[key]])
    assert class_names == STORED_FIELDS.keys()
    for class_name in STORED_FIELDS:
        unused = [f.name for f in dataclasses.fields(STORABLE_CLASSES[class_name]) if f.init and f not in used_fields]
        assert not unused, class_name


def test_format_1_fit_by_reg_has_one_noise_for_all_outputs():
    exact = rk.load(SAVED_DIRECTORY / "format1" / "ridge.rks")
    restricted = rk.load(SAVED_DIRECTORY / "format1" / "restricted.rks")
    for f in exact, restricted:
        total_weight = 24 if f is restricted else (np.arange(24) % 4).sum()
        observation_count = np.count_nonzero(~np.isnan(Y_MISSING if f is restricted else Y_MISSING[f.support]))
        assert_allclose(f.noise**2, [f.report.objective * total_weight / (observation_count - 2)] * 2)


def test_format_2_file_has_labels():
    f = rk.load(SAVED_DIRECTORY / "format2" / "labeled.rks")
    assert f.columns == ("time", 7)
    assert f.output_names == (("flow", datetime.date(2024, 3, 1)), datetime.datetime(2024, 3, 1, 12))
    assert f.date_columns == (0,)


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0],
        [0.5, np.inf],
        [None, b"\xff"],
        pd.MultiIndex.from_tuples([("u", 1), ("u", 2)]),
        pd.date_range("2024", periods=2, tz="Asia/Tokyo"),
        pd.to_timedelta(["1h", "1ns"]),
        pd.period_range("2024", periods=2, freq="Y"),
    ],
)
def test_loaded_function_matches_labels_of_any_type(labels, tmp_path):
    inputs = pd.DataFrame(X, columns=labels)
    targets = pd.DataFrame(Y, columns=labels)
    f = rk.RKBS(rk.Gaussian()).fit(inputs, targets, 0.01)
    f.save(tmp_path / "model.rks")
    loaded = rk.load(tmp_path / "model.rks")
    assert (loaded.columns, loaded.output_names) == (f.columns, f.output_names)
    assert_array_equal(loaded.refit(inputs, targets.iloc[:, ::-1]).coef, f.refit(X, Y).coef)
    with pytest.raises(ValueError, match="in that order"):
        loaded(inputs.iloc[:, ::-1])


@pytest.mark.parametrize("name", STORED_FIELDS)
def test_stored_class_has_registered_fields_and_defaults_for_others(name):
    fields = {
        field.metadata.get("stored_name", field.name): field
        for field in dataclasses.fields(STORABLE_CLASSES[name])
        if field.init
    }
    assert STORED_FIELDS[name].keys() <= fields.keys()
    for added in fields.keys() - STORED_FIELDS[name].keys():
        assert fields[added].default is not dataclasses.MISSING


def test_schema_registers_all_public_storable_classes():
    exported = [getattr(rk, name) for name in rk.__all__]
    storable = {item.__name__ for item in exported if isinstance(item, type) and issubclass(item, Storable)}
    assert storable - STORED_FIELDS.keys() == {"Atom", "Custom", "Features", "Function", "Kernel"}


def test_user_class_cannot_take_registered_name(tmp_path):
    user_class = type("Gaussian", (rk.Gaussian,), {"__module__": __name__})
    assert STORABLE_CLASSES["Gaussian"] is rk.Gaussian
    with pytest.raises(ValueError, match="Python code"):
        rk.RKBS(user_class()).function([0], [1]).save(tmp_path / "model.rks")
