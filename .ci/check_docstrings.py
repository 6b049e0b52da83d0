"""Validate the docstring of every public name of the installed rkspaces with numpydoc, and run its examples."""

import doctest
import inspect
import os
import sys
import tempfile
from contextlib import chdir
from functools import cached_property

from numpydoc.validate import validate

os.environ["MPLBACKEND"] = "agg"

import rkspaces
import rkspaces.estimators
import rkspaces.plot
import rkspaces.testing

OPTIONAL_CHECKS = {
    "GL01",  # the summary starts on the line of the opening quotes here
    "ES01",  # extended summary
    "SA01",  # See Also section
}
ATTRIBUTE_CHECKS = {"GL08", "SS01"}
"""A property needs only a summary."""


def find_public_objects():
    """Return the public functions, classes and class members, each under one importable name."""
    names = {}
    for module in rkspaces, rkspaces.estimators, rkspaces.plot, rkspaces.testing:
        for name in module.__all__:
            names.setdefault(getattr(module, name), f"{module.__name__}.{name}")
    for owner, owner_name in list(names.items()):
        if not inspect.isclass(owner):
            continue
        for base in owner.__mro__:
            if not base.__module__.startswith("rkspaces"):
                continue
            for name in vars(base):
                member = inspect.getattr_static(owner, name)
                is_documentable = inspect.isroutine(member) or isinstance(member, property | cached_property)
                if is_documentable and not name.startswith("_") and not is_override(owner, name):
                    names.setdefault(member, f"{owner_name}.{name}")
    return names


def is_override(owner, name):
    """Return whether the member implements an interface that a base class documents, or comes from scikit-learn."""
    definitions = [base for base in owner.__mro__ if name in vars(base)]
    member = inspect.getattr_static(owner, name)
    if type(member).__module__.startswith("sklearn"):
        return True
    has_examples = "Examples" in (member.__doc__ or "")
    return len(definitions) > 1 and not has_examples


def find_errors(member, name):
    """Return the numpydoc errors of one object, and one more if its examples fail."""
    errors = [error for error in validate(name)["errors"] if error[0] not in OPTIONAL_CHECKS]
    if isinstance(member, property | cached_property):
        errors = [error for error in errors if error[0] in ATTRIBUTE_CHECKS]
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(member) or "", {}, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    if runner.run(test).failed:
        errors.append(("doctest", "An example fails"))
    return errors


def main():
    public_objects = find_public_objects()
    error_count = 0
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for member, name in public_objects.items():
            for code, message in find_errors(member, name):
                print(f"{name}: {code} {message}")
                error_count += 1
    print(f"{len(public_objects)} public docstrings checked, {error_count} errors")
    return int(error_count > 0)


if __name__ == "__main__":
    sys.exit(main())
