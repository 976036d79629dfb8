import pytest

from gradatim.compiler.run import cores
from gradatim.optim.memory import memory_limit

JOB = "system.slice/slurmstepd.scope/job_7"


@pytest.fixture(autouse=True)
def system_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "proc/self/cgroup")
    monkeypatch.setattr(cores, "_HIERARCHY", tmp_path / "sys/fs/cgroup")


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        (
            f"0::/{JOB}/step_0/task_0",
            {
                f"{JOB}/step_0/task_0/memory.max": "max",
                f"{JOB}/step_0/memory.max": "9000",
                f"{JOB}/memory.max": "4096",
                f"{JOB}1/memory.max": "1",
            },
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": "4096",
                "memory/other/memory.limit_in_bytes": "1",
            },
        ),
        ("0::/", {"memory.max": "4096"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["Slurm, v2", "Slurm, v1", "container, v2", "container, v1"],
)
def test_the_least_limit_above_the_process_counts(tmp_path, groups, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit() == 4096


def test_without_cgroups_the_machines_memory_counts():
    assert memory_limit() > 2**28
