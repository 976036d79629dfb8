import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradatim as gd
from gradatim.compiler.run.cores import usable_cores

SCRIPT = Path(__file__).with_name("ranks.py")
RANKS = runpy.run_path(str(SCRIPT))
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK = ["-launcher", "fork", "-iface", INTERFACE]
# The transports, like the launcher, must listen on no other interface.
LOCAL_TRANSPORTS = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": INTERFACE}


def launch(folder, *ranks, options=(), hosts="localhost", **variables):
    """Run one rank for each list of Python's arguments."""
    if sys.platform == "win32":
        pytest.skip("MPICH has no build for Windows")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    parts = [word for args in ranks for word in (":", "-n", "1", sys.executable, *args)]
    unset = {"GRADATIM_NUM_THREADS": "", "OMP_NUM_THREADS": ""}
    environment = os.environ | LOCAL_TRANSPORTS | {"MPIEXEC_TIMEOUT": "60"} | unset | variables
    done = subprocess.run(
        [mpiexec, *LOOPBACK, "-hosts", hosts, *options, *parts[1:]],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert "TIMED OUT" not in (done.stdout + done.stderr).upper()
    return done


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = launch(folder, *[[SCRIPT, "everything"]] * 3)
    assert done.returncode == 0, done.stderr
    return [gd.load(folder / f"{rank}.safetensors") for rank in range(3)]


@pytest.mark.parametrize("case", RANKS["CASES"])
def test_uneven_and_empty_shards_give_one_processs_result_by_one_exchange_a_step(results, case):
    alone, _, _ = RANKS["train"](case, RANKS["POINTS"])
    for values, steps, exchanges in (result[case] for result in results):
        np.testing.assert_allclose(values, alone, rtol=1e-9, atol=1e-12)
        assert np.array_equal(values, results[0][case][0]) and exchanges == steps


@pytest.mark.parametrize("solver", RANKS["SOLVERS"])
def test_least_squares_on_those_shards_gives_one_processs_result(results, solver):
    alone = RANKS["least_squares"](RANKS["POINTS"], **RANKS["SOLVERS"][solver])
    np.testing.assert_allclose(results[0][solver], alone, rtol=1e-8, atol=1e-11)
    assert all(np.array_equal(result[solver], results[0][solver]) for result in results)


def test_a_gradient_that_only_one_rank_has_counts_and_the_rows_may_change(results):
    assert [result["apart"] for result in results] == [[-1.75 - 1, -2 - 8]] * 3


def test_compiled_exchanges_keep_their_order_even_where_they_are_unused(results):
    assert [result["in turn"] for result in results] == [[27, 54], [30, 60], [2, 3]]


def test_reductions_broadcasts_and_shards(results):
    for result in results:
        np.testing.assert_equal(result["reduced"], [[1, np.nan], [2, np.nan], [0, np.nan]])
        assert result["counts"] == [2, -1] and result["broadcast"] == [2, 2, 2, 2]
        assert "different shapes" in result["refusal"]
    shards = [[[0], [0, 1, 2]], [[1], [3, 4]], [[], [5, 6]]]
    assert [result["shards"] for result in results] == shards


def test_clipping_acts_on_the_mean_gradient(results):
    for result in results:
        np.testing.assert_allclose(result["clipped"], [[-0.6, -0.8, 1], [-3, -3.5, 1]] * 2, 1e-6)


def test_long_vectors_go_in_several_messages(results):
    x = np.arange(21.0).reshape(3, 7)
    for result in results:
        np.testing.assert_equal(result["in_pieces"], (6 * x, 2 * x, 64))


def test_ranks_that_disagree_all_raise(results):
    for messages in (result["refusals"] for result in results):
        assert "different shapes, dtypes" in messages["dtype"] and "options" in messages["op"]
        assert "parameters have come apart" in messages["drift"]


def test_ranks_on_one_host_share_its_cores(results):
    assert [result["threads"] for result in results] == [max(1, usable_cores() // 3)] * 3


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_step_on_another_engine_gives_one_processs_result(backend, tmp_path):
    done = launch(tmp_path, *[[SCRIPT, "on_engine", backend]] * 2)
    assert done.returncode == 0, done.stderr
    alone, _, _ = RANKS["train"]("compiled", RANKS["POINTS"])
    for rank in range(2):
        np.testing.assert_allclose(gd.load(tmp_path / f"{rank}.safetensors"), alone, rtol=1e-9)


@pytest.mark.parametrize(("how", "message"), [("raise", "data is missing"), ("exit", "has exited")])
def test_a_failure_on_one_rank_ends_the_job(how, message, tmp_path):
    done = launch(tmp_path, *[[SCRIPT, "fail", how]] * 2)
    assert done.returncode != 0 and message in done.stderr


def _scripts(*lines):
    return [["-c", f"import sys, gradatim as gd; {line}"] for line in lines]


JOINS = "gd.distributed.rank()"
#: Hydra takes these for two hosts.
APART = "localhost,127.0.0.1"
UNFLUSHED = (
    "import atexit; atexit.register(open, 'handled', 'x'); "
    "log = open('log', 'w'); log.write('kept'); open('missing data')"
)


@pytest.mark.parametrize("hosts", ["localhost", APART])
def test_a_failure_before_a_rank_joins_ends_the_job_and_loses_nothing(hosts, tmp_path):
    done = launch(tmp_path, *_scripts(JOINS, UNFLUSHED), hosts=hosts)
    assert done.returncode != 0 and "missing data" in done.stderr
    assert (tmp_path / "log").read_text() == "kept" and (tmp_path / "handled").exists()


def test_a_failure_under_srun_without_mpi_is_an_ordinary_one(tmp_path):
    environment = os.environ | {"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "4"}
    command = [sys.executable, *_scripts(UNFLUSHED)[0]]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 1
    assert (tmp_path / "log").read_text() == "kept" and (tmp_path / "handled").exists()


@pytest.mark.parametrize("before", ["pass", "import mpi4py.MPI"])
def test_an_exit_before_a_rank_joins_ends_the_job(before, tmp_path):
    done = launch(tmp_path, *_scripts(f"{before}; {JOINS}", f"{before}; sys.exit()"))
    assert done.returncode != 0 and "has exited" in done.stderr


def test_an_exit_that_no_rank_can_see_ends_the_job_in_time(tmp_path):
    ranks = *_scripts(JOINS), ["-c", "pass"]
    done = launch(tmp_path, *ranks, hosts=APART, GRADATIM_JOIN_TIMEOUT="0.5")
    assert done.returncode != 0 and "set GRADATIM_JOIN_TIMEOUT" in done.stderr


def test_a_launcher_need_not_state_the_size(tmp_path):
    line = "sys.exit(gd.distributed.all_reduce(1 + gd.distributed.rank()).item() != 3)"
    done = launch(tmp_path, *_scripts(line, line), options=["-pmi-port"], hosts=APART)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("variables", [{"WORLD_SIZE": "2"}, {"PALS_RANKID": "1"}])
def test_a_rank_that_mpi_sees_alone_does_not_train_alone(variables, tmp_path):
    done = launch(tmp_path, *_scripts(JOINS), options=["-pmi-port"], **variables)
    assert done.returncode != 0 and "sees this one alone" in done.stderr


def test_without_mpi4py_one_rank_runs_and_several_name_the_install_command(tmp_path):
    code = "import sys; sys.modules['mpi4py'] = None; import gradatim as gd; d = gd.distributed; "
    code += "print(d.rank(), d.world_size(), d.all_reduce(2).item(), d.shard([5, 6]))"
    assert launch(tmp_path, ["-c", code]).stdout == "0 1 2 [5, 6]\n"
    done = launch(tmp_path, *[["-c", code]] * 2)
    assert done.returncode != 0 and "pip install 'gradatim[mpi]'" in done.stderr


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d, adam: d.DataParallel(adam.params, 3), TypeError, "expected an optimiser"),
        (lambda d, adam: d.DataParallel(adam, np.ones(3)), TypeError, "number of rows"),
        (lambda d, adam: d.DataParallel(adam, -1), ValueError, "at least 0"),
        (lambda d, adam: d.DataParallel(adam, 0), ValueError, "no rank has any rows"),
        (lambda d, adam: d.all_reduce(1.0, "product"), ValueError, "op must be"),
        (lambda d, adam: d.broadcast(adam.params, root=1), ValueError, "root"),
        (lambda d, adam: d.broadcast([1.0]), TypeError, "can't be overwritten"),
        (lambda d, adam: d.broadcast(np.ma.masked_less([0.0], 1)), TypeError, "no mask"),
        (lambda d, adam: d.shard(np.array(1.0)), TypeError, "with rows"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(gd.distributed, gd.optim.Adam([gd.nn.Parameter(1.0)]))
