import pytest

from adaptnet import memory


@pytest.mark.parametrize(
    ("cgroup", "limits"),
    [
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n",
            {
                "memory/other/memory.limit_in_bytes": 1,
                "memory/slurm/job_7/memory.limit_in_bytes": 4000,
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
            },
        ),
        ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": 4000}),
        ("0::/slurm/job_7\n", {"slurm/memory.max": 4000, "slurm/job_7/memory.max": "max"}),
    ],
    ids=["nested_v1", "v1_in_a_container", "nested_v2"],
)
def test_limit_of_any_ancestor_cgroup_applies(tmp_path, cgroup, limits):
    for name, text in {"cgroup": cgroup, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".strip() + "\n")
    assert min(memory._read_cgroup_limits(tmp_path / "cgroup", tmp_path)) == 4000
