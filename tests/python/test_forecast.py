"""train_sphere reads what xarray writes, and xarray reads its forecasts."""

import json
import subprocess

import numpy as np
import pytest
import xarray as xr


def test_round_trip_through_xarray(build, tmp_path):
    def train_sphere(options):
        command = [build / "bin" / "train_sphere", "--device", "cpu", *options.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        if "built without NetCDF" in done.stderr:
            pytest.skip("built without NetCDF")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    hour = np.timedelta64(1, "h")
    times = np.datetime64("2024-02-27", "ns") + 6 * hour * np.arange(20)
    names = {"units": "K", "standard_name": "air_temperature", "long_name": "Temperature"}
    values = np.random.default_rng(0).normal(280, 5, (20, 2, 5, 8))
    data = xr.Dataset(
        {"t": (("time", "level", "lat", "lon"), values, names)},
        {
            "time": times,
            "level": ("level", [850, 500], {"units": "hPa"}),
            "lat": np.linspace(-90, 90, 5),
            "lon": np.arange(-180, 180, 45),
        },
    )
    # Each file counts from its own first time, and the start's time is a scalar.
    data.isel(time=slice(9)).to_netcdf(tmp_path / "early.nc")
    data.isel(time=slice(9, None)).to_netcdf(tmp_path / "late.nc")
    data.isel(time=7).to_netcdf(tmp_path / "start.nc")
    trained = train_sphere("--data late.nc early.nc --lead 2 --width 2 --epochs 0 --out run")
    assert trained["train_pairs"] == 14

    start, last = "start.nc", times[7]
    for _ in range(2):
        result = train_sphere(f"--weights run/model.safetensors --predict {start} --steps 3")
        start = result["forecast"]
        forecast = xr.load_dataset(tmp_path / start)
        assert forecast.forecast_reference_time == last
        np.testing.assert_array_equal(forecast.time, last + 12 * hour * np.arange(1, 4))
        assert forecast.t.attrs == names
        assert forecast.level.units == "hPa"
        # An untrained model forecasts no change.
        same = forecast.t.sel(level=data.level, latitude=data.lat, longitude=data.lon % 360)
        np.testing.assert_allclose(same[-1], values[7], rtol=1e-6)
        last = forecast.time.values[-1]
