"""The memory that is free under a container's caps."""

import sys

import pytest
import torch

from glinsat import SizeLimitError, _memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
MB = 10**6


def version_2(group, cap, used=100, cached=0):
    files = {"max": cap if cap == "max" else cap * MB, "current": used * MB, "stat": f"inactive_file {cached * MB}"}
    return {f"{group}/memory.{name}": value for name, value in files.items()}


def version_1(group, cap, used=100, cached=0):
    files = {"limit_in_bytes": cap * MB, "usage_in_bytes": used * MB, "stat": f"total_active_file {cached * MB}"}
    return {f"memory/{group}/memory.{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    "membership, files, free",
    [
        ("0::/", version_2(".", 500), 400),
        ("0::/job/step", version_2("job", 500, used=300) | version_2("job/step", "max"), 200),
        ("0::/job/step", version_2("job", 500) | version_2("job/step", 300), 200),
        ("0::/job", version_2("job", 500, used=450, cached=250) | version_2("other", 150), 300),
        ("5:cpu:/a\n4:memory:/job/step\n0::/", version_1("job", 500, cached=50) | version_1("job/step", 10**12), 450),
        ("4:memory:/docker/abc", version_1(".", 500), 400),
        ("4:memory:/docker/abc/job", version_1(".", 500) | version_1("job", 300), 200),
        ("", {}, 1024),
    ],
    ids=["container", "parent", "own", "file cache", "version 1", "own part mounted", "below that part", "no cap"],
)
def test_the_tightest_cap_counts(tmp_path, monkeypatch, membership, files, free):
    for name, content in (files | {"self/cgroup": membership, "meminfo": "MemAvailable: 1000000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n" if content != "" else "")
    monkeypatch.setattr(_memory, "_PROC", tmp_path)
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    assert _memory.available(torch.device("cpu")) == free * MB
    with pytest.raises(SizeLimitError, match="GB is free"):
        _memory.require((free + 1) * MB, torch.device("cpu"), "This", "")
