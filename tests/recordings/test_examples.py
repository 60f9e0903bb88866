from pathlib import Path

import numpy as np
import polars as pl
import pytest

from thinwire.bundle.feature_spec import matching
from thinwire.bundle.pipeline import load_pipeline
from thinwire.operators.features.channels import Channel
from thinwire.recordings.recording import open_recording

EXAMPLES = Path(__file__).parents[2] / "examples"
TABLES = {
    "activity": "dsads.parquet",
    "activity-gateways": "dsads.parquet",
    "beijing": "beijing_air.parquet",
    "intel": "intel_lab.parquet",
    "occupancy": "room_occupancy.parquet",
    "pamap2": "pamap2_subject109.parquet",
    "smartstar": "smartstar.parquet",
}
RAW = {
    "activity-raw": ("dsads_*.txt", "activity"),
    "beijing-raw": ("PRSA_*.csv", "beijing"),
    "occupancy": ("Occupancy_Estimation.csv", "occupancy"),
    "pamap2-raw": ("pamap2_*.dat", "pamap2"),
}


def read(example, sources):
    """Return the example's channels, their values, and whether the recording has its target."""
    pipeline = load_pipeline(EXAMPLES / f"{example}.toml")
    recording = open_recording(sources, pipeline.recording, pipeline.step_ns)
    globs = [glob for device in pipeline.devices.values() for glob in device.channels]
    found = [matching(glob, recording.columns) for glob in globs]
    assert all(found)
    assert pipeline.recording.target is None or recording.find(pipeline.recording.target)
    assert recording.statistics().set_aside == {}
    channels = [Channel(name, recording.categories(name)) for names in found for name in names]
    return channels, np.hstack([block.values for block in recording.blocks(channels)])


@pytest.mark.parametrize("example", [*TABLES, *RAW])
def test_an_example_is_valid_and_credits_its_data(example):
    path = EXAMPLES / f"{example}.toml"
    assert load_pipeline(path).name == example
    assert "# Data: " in path.read_text()
    assert f"({path.name})" in (EXAMPLES / "README.md").read_text()


@pytest.mark.parametrize("example", TABLES)
def test_an_example_reads_the_numbers_in_its_table(data_dir, example):
    channels, values = read(example, data_dir / TABLES[example])
    numeric = [index for index, channel in enumerate(channels) if channel.categories is None]
    table = pl.read_parquet(data_dir / TABLES[example])
    expected = table[[channels[index].name for index in numeric]].to_numpy().T
    assert np.array_equal(values[numeric], expected, equal_nan=True)


@pytest.mark.parametrize("example", RAW)
def test_a_publishers_file_reads_as_the_first_rows_of_its_table(data_dir, example):
    glob, twin = RAW[example]
    _, values = read(example, sorted(data_dir.glob(f"raw/{glob}")))
    _, expected = read(twin, data_dir / TABLES[twin])
    np.testing.assert_allclose(
        values[:, :3000], expected[: len(values), : values.shape[1]][:, :3000], rtol=1e-6
    )
