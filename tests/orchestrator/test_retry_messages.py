"""What the user is told when a cell has used up its retries."""

import ray

from orchestrator.cluster.failure_messages import final_failure_message, nccl_complaint
from orchestrator.execute.step_sequence import PeersLost


def test_exhausted_retries_give_the_last_cause_in_its_own_words():
    lost = ray.exceptions.RayTaskError("step", "a traceback", PeersLost("NCCL error: remote process exited"))
    assert "4 times: NCCL error: remote process exited" in final_failure_message(lost.as_instanceof_cause())
    assert final_failure_message(RuntimeError("The actor died.\nSIGSEGV")).endswith("Ray said: The actor died. SIGSEGV")


def test_what_nccl_said_before_it_aborted_a_replica_is_found_in_this_runs_log(tmp_path):
    old = "NCCL error: of an earlier run\n"
    (log := tmp_path / "ray.log").write_text(old)
    assert nccl_complaint(log, len(old)) == ""
    log.write_text(old + "(Replica pid=7) [rank1] terminated: NCCL error: unhandled system error\nother\n")
    assert nccl_complaint(log, len(old)) == "NCCL error: unhandled system error"
