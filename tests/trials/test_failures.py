import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.trials.failures import Failure, classify

OOM = "torch.OutOfMemoryError: NPU out of memory. Tried to allocate 1.16 GiB (NPU 3)"
TIME_OUT = "RuntimeError: HCCL function error: HcclAllreduce, error code is 9 EI0002"
HARMLESS = "Traceback (most recent call last):\nModuleNotFoundError: No module named 'acl'\n"


def traceback(error, *functions, prefix=""):
    frames = [f'  File "/code/file.py", line 7, in {name}\n    call()' for name in functions]
    lines = "\n".join(["Traceback (most recent call last):", *frames, error]).splitlines()
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("log", "status"),
    [
        (OOM, "oom"),
        ("RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB", "oom"),
        ("ValueError: No available memory for the cache blocks.", "kv_cache_too_small"),
        ("ValueError: ... is larger than the available KV cache memory", "kv_cache_too_small"),
        ("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
         "host_oom"),
        (TIME_OUT, "communication_timeout"),
        ("[rank3]: Watchdog caught collective operation timeout", "communication_timeout"),
        (traceback("ValueError: bad sizes", "train", "validate_rl_args"), "refused"),
        (traceback("AssertionError: 28 is not divisible by 8", "ensure_divisibility"), "refused"),
        ("(Worker pid=3) could not load the checkpoint\nActorDiedError: x", "refused"),
        (traceback("ModuleNotFoundError: No module named 'vllm'", "<module>"), "broken_setup"),
        (traceback("ValueError: The key: lr2 is missing, causing the", "update"), "broken_setup"),
        ("python: can't open file 'cli/train_grpo.py': [Errno 2]", "broken_setup"),
        ("autotune.core.errors.PlacementError: node ab has left the Ray cluster", "node_lost"),
        ("autotune.core.errors.PlacementError: the trainer asks for 64 CPU", "broken_setup"),
        ("ray.exceptions.RayTaskError(ActorDiedError): ray::train() (pid=1)", "crashed"),
        (traceback("ValueError: odd", "forward"), "crashed"),
    ],
)  # fmt: skip
def test_each_kind_of_failure_is_told_apart(log, status):
    assert classify(log).status == status


@pytest.mark.parametrize(
    ("functions", "phase"),
    [
        (("update", "update_actor", "compute_log_probs"), "update"),
        (("compute_ref_log_prob", "forward"), "log_probs"),
        (("generate_sequences", "enter_infer_mode"), "reshard"),
        (("generate_sequences", "execute_model"), "rollout"),
        (("initialize", "get_model"), None),
    ],
)
def test_the_phase_comes_from_the_failing_ranks_own_traceback(functions, phase):
    failing = traceback(OOM, *functions, prefix="\x1b[36m(Worker pid=2, ip=10.0.0.2)\x1b[0m ")
    peer = traceback(TIME_OUT, "generate_sequences", prefix="(Worker pid=1) ")
    mixed = peer + failing.replace("\n", "\n(Worker pid=1) Traceback\n", 3)
    assert classify(mixed) == Failure("oom", OOM, phase)


def test_a_harmless_traceback_at_start_up_is_not_the_cause():
    assert classify(HARMLESS + traceback("KeyError: 'x'", "update")).reason == "KeyError: 'x'"
    assert classify(HARMLESS + TIME_OUT).status == "communication_timeout"


def test_an_error_in_a_phase_explains_its_peers_time_out():
    failure = classify(traceback("KeyError: 'x'", "update") + TIME_OUT)
    assert failure == Failure("crashed", "KeyError: 'x'", "update")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text())
def test_any_text_around_it_leaves_an_oom_an_oom(text):
    assert classify(f"{text}\n{OOM}\n{text}").status == "oom"
