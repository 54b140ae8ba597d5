"""Two processes on gloo, compared with a single process."""

import json
import os
import socket
import subprocess
import sys

import distributed_worker
import pytest
import torch


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, distributed_worker.__file__, directory],
            env=os.environ | environment | {"RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        errors = [process.communicate(timeout=600)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    exit_codes = [process.returncode for process in processes]
    assert exit_codes == [1, 9], "\n".join([f"exit codes {exit_codes}", *errors])
    return directory, [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)], errors


@pytest.mark.parametrize("case", distributed_worker.CASES)
def test_two_ranks_agree_with_each_other_and_with_one_process(launch, case):
    (first, second), single_process = (results[case] for results in launch[1]), distributed_worker.run_case(case)[1]
    assert first["history"] == second["history"] == single_process["history"]
    assert first["outputs"] == second["outputs"]
    torch.testing.assert_close(
        torch.tensor(first["outputs"]), torch.tensor(single_process["outputs"]), atol=5e-3, rtol=0
    )
    assert first["score"] == second["score"] == pytest.approx(single_process["score"], abs=0.02)
    assert first["candidates"] + second["candidates"] == single_process["candidates"]
    assert bool(second["candidates"]) == (case == "genetic")


def test_ranks_agree_on_latency_dependent_choices(launch):
    first, second = (results["mixed"] for results in launch[1])
    assert first == second and first["sparse"] > 0


def test_a_streamed_model_is_distilled_in_shards_and_resumes(launch):
    (first, second), single_process = (
        (results["fsdp"] for results in launch[1]),
        distributed_worker.train_streamed_decoder(),
    )
    assert first["outputs"] == second["outputs"]
    assert (first["fraction"], second["fraction"], single_process["fraction"]) == (0.5, 0.5, 1)
    torch.testing.assert_close(
        torch.tensor(first["outputs"]), torch.tensor(single_process["outputs"]), atol=5e-3, rtol=0
    )


def test_only_the_first_rank_writes(launch):
    assert (launch[0] / "out0/secateur.json").exists() and not (launch[0] / "out1").exists()


@pytest.mark.parametrize("case", ["fails forward", "fails backward"])
def test_a_rank_that_fails_propagates_its_error(launch, case):
    first, second = (results[case] for results in launch[1])
    assert first.startswith("SecateurError: Rank 1 failed with ZeroDivisionError")
    assert second.startswith("ZeroDivisionError")


def test_gloo_threads_are_joined_before_prune_returns_or_raises(launch):
    first, second = (results["running callbacks"] for results in launch[1])
    assert first == [[0, None], [0, "SecateurError"]]
    assert second == [[0, None], [0, "ZeroDivisionError"]]


def test_a_rank_that_exits_ends_the_job(launch):
    assert "Another rank has died" in launch[2][0]


def test_data_that_is_already_sharded_is_refused(launch):
    assert all("different data" in results["sharded"] for results in launch[1])


def test_one_rank_can_prune_without_the_others(launch):
    assert launch[1][1]["not distributed"] is None
