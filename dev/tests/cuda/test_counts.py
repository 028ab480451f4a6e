"""What a step costs, by the simulator's counts."""

import json
import re
import sys
from collections import Counter

import pytest
from simulated import HOPPER, MMA, simulate, succeeded, train
from support import ROOT, TRAINER, json_lines


def counts_of(flags, folder):
    """Trains, and returns the simulator's counts for each rank."""
    stats = folder / "stats.jsonl"
    stats.unlink(missing_ok=True)
    succeeded(train(f"--no-save {MMA} {flags}", folder, GPUSIM_STATS=stats, GPUSIM_ARCH=90 if "wgmma" in flags else 80))
    return sorted(json_lines(stats), key=lambda counts: counts["rank"])


def one_step(flags, folder):
    """Returns each rank's counts for one step: those of a run of three steps, less those of a run of two."""
    steps = []
    for two, three in zip(
        counts_of(f"{flags} --steps 2", folder), counts_of(f"{flags} --steps 3", folder), strict=True
    ):
        step = {key: three[key] - two[key] for key in three if key not in ("kernels", "exchanges")}
        step["exchanges"] = three["exchanges"][len(two["exchanges"]) :]
        for count in ("launches", "blocks", "global_bytes", "tensor_flops"):
            later, earlier = (Counter({k["name"]: k[count] for k in counts["kernels"]}) for counts in (three, two))
            step[count] = later - earlier
        steps.append(step)
    return steps


def total(counter, name):
    return sum(count for kernel, count in counter.items() if name in kernel)


# Two MoE layers and two micro-batches. glm4_moe moves its selection bias in every step too.
STEP = "--family glm4_moe --layers 3 --micro-batch 1"


@pytest.mark.parametrize(
    ("flags", "waits"),
    [
        ("--batch 2", 1),
        ("--batch 2 --gemm cublas", 1 + 2 * 2),
        ("--batch 2 --gemm wgmma --attention cudnn", 1),
        ("--gpus 2", 1),
        ("--gpus 2 --ep 2 --recompute --exchange nccl", 1 + 2 * 2),
        ("--gpus 2 --ep 2 --gemm wgmma --exchange copy", 1 + 2 * 2),
    ],
)
def test_waits_and_allocations(tmp_path, flags, waits):
    for step in one_step(f"{STEP} {flags}", tmp_path):
        assert (step["host_synchronizations"], step["allocations"]) == (waits, 0)
        assert (step["attributes_set"], step["tensor_maps"]) == (0, 0)


def test_launches_do_not_grow_with_the_experts(tmp_path):
    few, many = (one_step(f"--experts {experts}", tmp_path)[0]["launches"] for experts in (8, 256))
    assert few == many and total(few, "mma_gemm") == 2 * 6


def test_passes_over_memory(tmp_path):
    """One layer with top-2, and two micro-batches. A pass reads or writes one bf16 tensor with a row for each token."""
    shape = "--layers 1 --dim 256 --heads 8 --kv-heads 8 --vocab 512 --seq-len 32 --batch 2 --micro-batch 1"
    [step] = one_step(shape, tmp_path)

    def passes(name, width):
        """This rounds down, since indices, RoPE's table and partial sums add up to less than one pass."""
        return total(step["global_bytes"], name) // (2 * 32 * width * 2)

    gains = 2  # passes' worth of reading the fp32 norm weights for each token, although a real cache serves those
    # The three norms sum the embedding; the stream and a branch; and the stream and two experts. Each writes x and out.
    assert passes("rmsnorm_forward", 256) == (1 + 2 + 3) + 3 * (2 + gains)
    # Their gradients have one, three and one terms. Each reads x, and reads and writes dx. A chunk shares its gains.
    assert passes("rmsnorm_backward", 256) == (1 + 3 + 1) + 3 * 3
    assert (passes("rope_forward", 512), passes("rope_backward", 512)) == (2, 3)
    assert passes("cross_entropy", 512) == 2
    assert total(step["launches"], "split_weights") == 1


def test_bytes_for_each_parameter(tmp_path):
    """AdamW reads 16 bytes and writes 14. The gradient's norm reads 4 more, but not for the experts."""
    flags = "--experts 64 --expert-dim 32"
    params, experts = json.loads(succeeded(train(f"{flags} --dry-run", tmp_path)))["params"], 2 * 64 * 3 * 32 * 32
    [step] = one_step(flags, tmp_path)
    assert total(step["global_bytes"], "adamw") == pytest.approx(30 * params, rel=0.01)
    assert total(step["global_bytes"], "squares_kernel") == pytest.approx(4 * (params - experts), rel=0.01)


def test_hidden_tiles_and_uncounted_tokens_are_skipped(tmp_path):
    """Sixteen examples fill a sequence. Each takes 32 places, and has 4 tokens that count."""
    example = {"input_ids": list(range(33)), "labels": [-100] * 29 + list(range(29, 33))}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(example)}\n" * 16)
    shape = "--layers 1 --seq-len 512 --batch 1"
    [text] = one_step(shape, tmp_path)
    [examples] = one_step(f"{shape} --data a.jsonl --val-data a.jsonl --vocab 257", tmp_path)
    assert [total(step["blocks"], "cross_entropy") for step in (text, examples)] == [512, 16 * 4]
    for name in ("attention_forward", "_kv_kernel", "_q_kernel"):
        assert 0 < total(examples["tensor_flops"], name) < total(text["tensor_flops"], name) / 4
        assert total(examples["global_bytes"], name) < total(text["global_bytes"], name)


def test_a_frozen_matrix_has_no_gradient_update_or_traffic(tmp_path):
    """Each of two layers is left with four of the experts' six products. Their adapters add seven thin ones each."""
    succeeded(train("--steps 0 --device cpu --export base", tmp_path))
    for flags, products in (("--freeze experts", 4), ("--lora 8", 4 + 2 * 7)):
        flags += " --init base --gpus 2"
        trained = json.loads(succeeded(train(f"{flags} --dry-run", tmp_path)))["trained_params"]
        steps = one_step(flags, tmp_path)
        assert sum(total(step["global_bytes"], "adamw") for step in steps) == pytest.approx(30 * trained, rel=0.01)
        for step in steps:
            assert total(step["launches"], "mma_gemm") == 2 * products
            assert step["bytes_sent"] == pytest.approx((4 + 2) * trained / 2, rel=0.05)
            assert (step["host_synchronizations"], step["allocations"], step["attributes_set"]) == (1, 0, 0)


def test_stored_ds_saves_two_products(tmp_path):
    [step] = one_step("--layers 1 --head-dim 128 --seq-len 128 --batch 1", tmp_path)
    forward, keys, queries = (total(step["tensor_flops"], name) for name in ("_forward", "_kv_kernel", "_q_kernel"))
    assert (keys, queries) == (2 * forward, forward // 2) and total(step["launches"], "stored_q") == 1


def test_dry_run_gives_the_bytes_sent(tmp_path):
    flags = "--gpus 2 --experts 0 --dense-dim 64"
    plan = succeeded(train(f"{flags} --dry-run", tmp_path, GPUSIM_GPUS=0))
    planned = int(re.search(r'"exchanged_bytes_per_step": (\d+)', plan)[1])
    assert '"device": "cuda"' in plan
    for step in one_step(flags, tmp_path):  # the norms' gains go once more, in fp32
        assert planned <= step["bytes_sent"] <= planned + 4 * 9 * 32


def check_main_loops(kernels, name, expected):
    """A main loop's loads are those of the lines that copy into shared memory."""
    kernels = [k for k in kernels if name in k["name"]]
    assert len(kernels) == expected
    for kernel in kernels:
        copies = [line for line in kernel["lines"] if line["shared_bytes"] and line["global_bytes"]]
        assert kernel["tensor_flops"] and kernel["bank_conflicts"] == 0, kernel["name"]
        assert copies and all(line["global_bytes"] >= 0.95 * line["sector_bytes"] for line in copies), kernel["name"]


def test_gemm_main_loops(tmp_path):
    succeeded(simulate(f"{ROOT}/build/bench_experts mma 512 256 256 2 1 1", tmp_path, GPUSIM_STATS="stats"))
    check_main_loops(json_lines(tmp_path / "stats")[0]["kernels"], "mma_gemm_kernel", 5 * 3)


def test_wgmma_counts_by_hand(tmp_path):
    """Two experts have 300 rows each, which are padded to 384."""
    succeeded(simulate(f"{ROOT}/build/bench_experts once 300 256 128 2 2 1", tmp_path, GPUSIM_STATS="stats", **HOPPER))
    kernels = [k for k in json_lines(tmp_path / "stats")[0]["kernels"] if "WgmmaShape<128" in k["name"]]
    assert [k["tensor_flops"] for k in kernels] == [n * 2 * 384 * 256 * 128 for n in (4, 2, 2, 4, 2, 4)]
    assert all(k["bank_conflicts"] == 0 and k["global_bytes"] >= 0.95 * k["sector_bytes"] for k in kernels)
    down = 2 * 3 * 2 * 3 * 128 * 128 * 2  # each tile loads 128 x 128 of a and of b, and stores as much
    assert down <= kernels[1]["global_bytes"] <= 1.01 * down


def test_sms_are_left_to_nccl_only_while_it_runs(tmp_path):
    """132 experts have more tiles than the card has SMs. Of three micro-batches, weights arrive beside the first one's
    two forward products, and gradients leave beside the last one's four backward products."""
    flags = "--gemm wgmma --layers 1 --experts 132 --batch 6 --micro-batch 1 --gpus 2 --comm-sms 16"
    step = one_step(flags, tmp_path)[0]
    assert total(step["blocks"], "wgmma") == 6 * 116 + 12 * 132
    outside_the_head = step["launches"]["cuBLAS"] // 3 - 2 * 3  # whose vocabulary of 257 is taken in two parts
    assert step["blocks"]["cuBLAS"] == 132 * step["launches"]["cuBLAS"] - 16 * outside_the_head


@pytest.mark.parametrize(("exchange", "ranks"), [("nccl", 2), ("copy", 4)])
def test_exchanges_have_work_beside_them(tmp_path, exchange, ranks):
    """There is no shared expert. A layer has four exchanges, each in two passes, and only NCCL launches for them."""
    flags = f"--layers 1 --seq-len 32 --top-k 4 --gpus {ranks} --ep {ranks} --exchange {exchange}"
    for step in one_step(flags, tmp_path):
        moved = [each["bytes"] for each in step["exchanges"]]
        hidden = [each["bytes"] for each in step["exchanges"] if each["flops_beside"]]
        assert len(moved) == 4 * 2 and sum(hidden) >= 0.8 * sum(moved)
        # Each pass's products are beside a message, and so are all those of the rank's own tokens.
        assert sum(each["flops_beside"] for each in step["exchanges"]) >= total(step["tensor_flops"], "mma_gemm")

        zero_1, counts = 3 + 3, 1  # three buckets have replicas; the counts of tokens are all-gathered once
        for_tokens = 4 * 2 * (exchange == "nccl")
        assert step["launches"]["NCCL"] == zero_1 + counts + for_tokens
        assert step["blocks"]["NCCL"] == 8 * (zero_1 + counts) + 16 * for_tokens
        assert bool(step["peer_copies"]) == (exchange == "copy")


def test_empty_messages_are_posted(tmp_path):
    """Only one rank has a sequence to sample, so the other has no tokens to send."""
    flags = "--gpus 2 --ep 2 --exchange nccl --steps 0 --sample-tokens 1"
    assert all(rank["empty_sends"] for rank in counts_of(flags, tmp_path))


def test_roofline(tmp_path):
    out = succeeded(simulate(f"{sys.executable} {ROOT}/dev/bench/roofline.py --toy", tmp_path))
    assert "| up | 0.0 | 0.0 | 0.00 | 6.2% | " in out  # an eighth of a tile's rows, and half its columns
    assert "| all six |" in out


def test_attention_main_loops(tmp_path):
    tests = "cuda_attention cuda_attention_with_narrower_values"
    succeeded(simulate(f"{ROOT}/test_moe {tests}", tmp_path, GPUSIM_STATS=tmp_path / "stats"))
    check_main_loops(
        [k for counts in json_lines(tmp_path / "stats") for k in counts["kernels"]], "_kernel<Pass<", 6 * 3 + 2
    )


def test_no_float_atomics():
    atomics = set(re.findall(rb"\b(?:atom|red)\.[\w.:]+", TRAINER.read_bytes()))
    assert atomics and all(re.search(rb"\.[us]32$", atomic) for atomic in atomics), atomics
