"""Checkpoints round-trip under any sharding, detect corruption and delete only their own files."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hsl_jax import UserError
from hsl_jax.storage import checkpoints
from hsl_jax.storage.checkpoints import Checkpoints
from hsl_jax.storage.migrations import FORMAT_VERSION
from hsl_jax.training.layout import shard_array

MESH_SHAPES = st.sampled_from([None, (1, 1), (2, 1), (1, 2)])  # None is a NumPy array
EVEN_SIZES = st.integers(1, 7).map(lambda half: 2 * half)
TREE = {"x": np.random.default_rng(0).normal(size=(2, 2000)).astype(np.float32)}


def make_sharding(mesh_shape):
    devices = np.array(jax.devices()[: np.prod(mesh_shape)]).reshape(mesh_shape)
    return NamedSharding(Mesh(devices, ("a", "b")), PartitionSpec("a", "b"))


def save_checkpoints(directory, checkpoint_count, retained_count):
    store = Checkpoints(directory, retained_count)
    for _ in range(checkpoint_count):
        store.save(TREE, {"format_version": FORMAT_VERSION})
    return store


@given(MESH_SHAPES, MESH_SHAPES, EVEN_SIZES, EVEN_SIZES, EVEN_SIZES, st.integers(40, 400))
def test_chunked_array_loads_under_any_sharding(
    save_mesh, load_mesh, saved_seed_count, loaded_seed_count, row_count, chunk_bytes
):
    values = np.arange(saved_seed_count * row_count * 5, dtype=np.float32).reshape(-1, row_count, 5)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "CHUNK_BYTES", chunk_bytes)
        store = Checkpoints(Path(directory), retained_count=1)
        tree = {"x": shard_array(values, make_sharding(save_mesh)) if save_mesh else values}
        store.save(tree, {"format_version": FORMAT_VERSION})
        if load_mesh:
            shape = jax.ShapeDtypeStruct(
                (loaded_seed_count, row_count, 5), np.float32, sharding=make_sharding(load_mesh)
            )
            actual = np.asarray(store.load(store.find_latest(), {"x": shape})["x"])
        else:
            actual = np.empty_like(values[:loaded_seed_count])
            store.load_into_arrays(store.find_latest(), {"x": actual})
    np.testing.assert_array_equal(actual[:saved_seed_count], values[:loaded_seed_count])


def test_bit_flip_in_any_file_is_detected(tmp_path):
    path = save_checkpoints(tmp_path, 3, retained_count=3).find_latest()
    (tmp_path / "2/_CHECKPOINT_METADATA").write_text("{}")
    files = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    largest_file = max(files, key=lambda file: len(files[file]))
    manifest = json.loads(files[path / "checksums.json"])
    expected_digest = hashlib.sha256(files[largest_file]).hexdigest()
    assert manifest[str(largest_file.relative_to(path))] == expected_digest

    for file, content in filter(lambda item: item[1], files.items()):
        corrupted = bytearray(content)
        corrupted[len(content) // 2] ^= 1
        file.write_bytes(corrupted)
        with pytest.raises(UserError, match=f"newest intact checkpoint is {tmp_path}/1"):
            Checkpoints.load(path, TREE)
        file.write_bytes(content)
    np.testing.assert_array_equal(Checkpoints.load(path, TREE)["x"], TREE["x"])


@pytest.mark.parametrize("name", ["checksums.json", "_CHECKPOINT_METADATA", "state/_METADATA"])
def test_missing_file_is_detected(tmp_path, name):
    store = save_checkpoints(tmp_path, 1, retained_count=1)
    (tmp_path / "1" / name).unlink()
    with pytest.raises(UserError, match=f"the file {name} is missing"):
        store.load(store.find_latest(), TREE)


def test_shape_mismatch_is_not_reported_as_corruption(tmp_path):
    store = save_checkpoints(tmp_path, 1, retained_count=1)
    with pytest.raises(UserError, match=r"expected shape \(7,\).*found \(2000,\).*checksums match"):
        store.load(store.find_latest(), {"x": np.empty((2, 7), np.float32)})


def test_retention_deletes_only_own_files(tmp_path):
    save_checkpoints(tmp_path, 2, retained_count=2)
    shutil.copytree(tmp_path / "1", tmp_path / "1.old")
    (tmp_path / "1/notes.txt").touch()
    (tmp_path / "2027-notes.txt").touch()
    (tmp_path / "7").mkdir()
    store = save_checkpoints(tmp_path, 2, retained_count=1)
    user_names = {"1", "1.old", "2027-notes.txt", "7"}
    assert {path.name for path in tmp_path.iterdir()} == user_names | {"9"}
    store.clear()
    assert {path.name for path in tmp_path.iterdir()} == user_names
