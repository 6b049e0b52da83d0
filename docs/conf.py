"""Sphinx configuration: the Markdown pages, the API reference from the docstrings, and the example gallery."""

import inspect
from functools import cached_property

import rkspaces
import rkspaces.estimators

project = "rkspaces"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc", "sphinx_gallery.gen_gallery"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
default_role = "py:obj"
smartquotes = False  # a prime in a formula is not a quotation mark
myst_heading_anchors = 3

html_theme = "furo"
html_title = "rkspaces"
html_static_path = ["_static"]
html_css_files = ["layout.css"]
html_show_copyright = False
html_copy_source = False

autodoc_typehints = "none"  # the docstrings give the types, with shapes
toc_object_entries_show_parents = "hide"
numpydoc_show_class_members = False

sphinx_gallery_conf = {
    "examples_dirs": "../examples/gallery",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "capture_repr": (),
    "download_all_examples": False,
    "write_computation_times": False,
}


INTERNAL_MEMBERS = {
    rkspaces.Function: {"check_fields", "convert_queries", "differentiate", "evaluate", "from_arguments"},
    rkspaces.Kernel: {
        "apply_adjoint",
        "apply_gram",
        "bind_table",
        "check_definite",
        "check_outputs",
        "check_points",
        "compute_diagonal",
        "compute_gram",
        "compute_jacobian",
        "compute_rank",
        "encode_categories",
        "get_block_size",
        "get_length_scales",
        "key",
        "settings",
        "split_separable",
        "summands",
    },
    rkspaces.Atom: {"feature_function", "get_lifting", "is_one", "is_repeatable", "is_step"},
    rkspaces.Cusp: {"compute_feature"},
    rkspaces.Transformed: {"compute_images"},
    rkspaces.Huber | rkspaces.Loss | rkspaces.NormLoss: {
        "build_proximal_map",
        "compute_dual_value",
        "compute_gradient",
        "compute_subgradient",
        "compute_value",
    },
    rkspaces.Penalty | rkspaces.Power: {"compute_conjugate", "compute_derivative", "compute_value"},
}
"""The members that only the package calls, on checked arrays, for each class and its subclasses."""


def list_documented_members(owner):
    """Return the names of the public methods and properties on the page of the class `owner`.

    A kernel's page omits the members that it inherits or overrides, which the pages of `Kernel` and `Atom` document.
    So does that of `NeighborFunction`, which refuses several methods of its base class.
    """
    omits_inherited = issubclass(owner, rkspaces.Kernel | rkspaces.NeighborFunction)
    omitted_bases = owner.__mro__[1:] if omits_inherited else ()
    internal_names = {name for base, members in INTERNAL_MEMBERS.items() if issubclass(owner, base) for name in members}
    names = []
    for name, member in inspect.getmembers_static(owner):
        if name in internal_names or (name.startswith("_") and name != "__call__"):
            continue
        is_own = any(name in vars(base) for base in owner.__mro__ if base.__module__.startswith("rkspaces"))
        is_omitted = any(name in vars(base) for base in omitted_bases)
        is_documentable = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if is_own and is_documentable and not is_omitted and not name.endswith("_request"):
            names.append(name)
    return names


autosummary_context = {
    "documented_members": {
        name: list_documented_members(getattr(module, name))
        for module in (rkspaces, rkspaces.estimators)
        for name in module.__all__
        if inspect.isclass(getattr(module, name))
    }
}
