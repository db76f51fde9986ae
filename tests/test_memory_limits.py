"""What the kernel's files say of the memory, laid out as in each kind of container and on a host."""

import pytest

from drawbar import memory

MIB = 1 << 20
NO_V1_LIMIT = 9223372036854771712


def v2(limit, used=0, cached=0):
    parts = dict.fromkeys(("active_file", "inactive_file", "slab_reclaimable"), cached * MIB // 3)
    stat = parts | {"file": used * MIB, "shmem": 7 * MIB}
    most = limit if limit == "max" else limit * MIB
    return {"memory.max": most, "memory.current": used * MIB, "memory.stat": stat}


def v1(limit, used=0, cached=0):
    parts = dict.fromkeys(("total_active_file", "total_inactive_file"), cached * MIB // 2)
    stat = parts | {"active_file": 0, "total_cache": used * MIB}
    most = NO_V1_LIMIT if limit == "max" else limit * MIB
    return {"memory.limit_in_bytes": most, "memory.usage_in_bytes": used * MIB, "memory.stat": stat}


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroup")

    def lay_out(membership, cgroups, boot="boot-1"):
        files = {
            "proc/meminfo": "MemAvailable:  921600 kB\nActive(anon):  4 kB\nShadowCallStack:10373888 kB",
            "proc/sys/kernel/random/boot_id": boot,
            "proc/self/cgroup": membership,
        }
        for folder, contents in cgroups.items():
            files |= {f"cgroup/{folder}/{name}": value for name, value in contents.items()}
        for name, value in files.items():
            lines = [f"{key} {n}" for key, n in value.items()] if isinstance(value, dict) else [str(value)]
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("\n".join(lines) + "\n")

    return lay_out


@pytest.mark.parametrize(
    ("membership", "cgroups", "limit", "free"),
    [
        pytest.param("0::/", {"": v2(500, used=400, cached=30)}, 500, [130], id="a v2 container"),
        pytest.param(
            "5:cpu,cpuacct:/pods/a\n4:memory:/pods/a\n0::/",
            {"memory": v1(500, used=400, cached=30)},
            500,
            [130],
            id="a v1 container, whose own cgroup is the root",
        ),
        pytest.param(
            "0::/slurm/job:7/task",
            {"slurm": v2(800, used=750), "slurm/job:7": v2(500, used=100), "slurm/job:7/task": v2("max")},
            500,
            [400, 50],
            id="a host, with limits above our cgroup",
        ),
        pytest.param("0::/", {"": v2(500, used=501)}, 500, [0], id="past the limit"),
        pytest.param("0::/", {"": {"memory.max": 500 * MIB}}, 500, [], id="a sandbox that counts nothing"),
    ],
)
def test_a_limit_counts_and_its_page_cache_is_free(kernel, membership, cgroups, limit, free):
    kernel(membership, cgroups)
    assert memory.limit() == limit * MIB
    assert list(memory.free_by_pool().values()) == [each * MIB for each in (900, *free)]


def test_with_no_limit_only_the_machine_counts(kernel):
    on_the_machine = memory.limit()
    assert memory.free_by_pool() == {}
    kernel("4:memory:/a\n0::/a", {"memory/a": v1("max"), "a": v2("max"), "b": v2(5)})
    assert (memory.limit(), memory.free_by_pool()) == (on_the_machine, {"boot-1": 900 * MIB})


def test_processes_name_alike_only_the_pools_that_they_share(kernel):
    def pools(container, boot):
        kernel(f"0::/pod/{container}", {"pod": v2(800), "pod/a": v2(400), "pod/b": v2(400)}, boot)
        return set(memory.free_by_pool())

    first = pools("a", "boot-1")
    others = pools("a", "boot-1"), pools("b", "boot-1"), pools("a", "boot-2")
    assert [len(first & other) for other in others] == [3, 2, 0]
