"""The folders' import rules. Imports inside functions count too."""

import graphlib
import sys

import grimp
import pytest

OURS = "verl_ext"
KNOW_VERL = ("plugin", "cpu")


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph(OURS, include_external_packages=True, cache_dir=None)


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imports(graph, folder):
    modules = [name for name in graph.modules if within(name, f"{OURS}.{folder}")]
    assert modules
    return {(name, other) for name in modules for other in graph.find_modules_directly_imported_by(name)}


def test_there_is_no_cycle(graph):
    edges = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(edges).static_order())) == len(edges)  # a cycle raises, and is named


def test_the_core_stands_alone(graph):
    allowed = (f"{OURS}.core", f"{OURS}.config", "numpy")
    outside = {(name, other) for name, other in imports(graph, "core") if not within(other, *allowed)}
    assert {(name, other) for name, other in outside if other not in sys.stdlib_module_names} == set()


def test_the_records_import_nothing_of_ours(graph):
    assert {other for _, other in imports(graph, "core.records") if within(other, OURS)} == set()


@pytest.mark.parametrize("library", ["verl", "ray", "transfer_queue"])
def test_only_two_folders_know_verl(graph, library):
    users = graph.find_modules_that_directly_import(library)
    assert {name for name in users if not within(name, *(f"{OURS}.{folder}" for folder in KNOW_VERL))} == set()


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("plugin", "cpu commands cli io.logs io.dumps"),
        ("plugin.workers", "plugin.driver plugin.checks plugin.checkpoint"),
        ("tasks", "plugin cpu commands"),
        ("io", "plugin cpu commands tasks"),
    ],
)
def test_a_folder_does_not_import(graph, folder, forbidden):
    packages = [f"{OURS}.{name}" for name in forbidden.split()]
    assert {(name, other) for name, other in imports(graph, folder) if within(other, *packages)} == set()
