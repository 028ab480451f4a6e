"""The shapes that the GPU report measures, and what they should reach on an H100."""

from dataclasses import dataclass

# The FLOPs of each of the experts' products, in units of rows x dim x expert width.
PRODUCTS = {"up": 4, "down": 2, "down, backward": 2, "up, backward": 4, "down, weights": 2, "up, weights": 4}

TARGET_MFU = {"fine": 0.40, "coarse": 0.43}
TARGET_RATIO = 1.5  # our speed over that of transformers at its best
TARGET_CHECK_SECONDS = 5  # what choosing and checking kernels may add to a start


@dataclass(frozen=True)
class Sizes:
    common: dict[str, int]  # train_moe's flags that all models share
    moes: dict[str, str]
    dense: dict[str, str]  # models with the active size of the MoEs
    fits: list[tuple[int, int]]  # layers and micro-batch, to try in turn
    steps: int
    long_steps: int  # at five times the batch
    layers: list[tuple[int, int, int, int, int]]  # tokens, dim, expert width, experts, k
    ceiling: int  # the side of the dense GEMM
    repeats: int
    tests: list[str]
    peer: str  # where PyTorch runs


FULL = Sizes(
    common={"dim": 1536, "heads": 12, "kv-heads": 4, "head-dim": 128, "vocab": 50304, "seq-len": 2048},
    moes={"fine": "--experts 128 --top-k 8 --expert-dim 256", "coarse": "--experts 32 --top-k 2 --expert-dim 1024"},
    dense={"dense": "--experts 0 --dense-dim 2048"},
    fits=[(12, 12), (6, 12), (4, 6), (2, 4), (2, 2), (1, 1)],
    steps=6,
    long_steps=3,
    layers=[
        (40960, 768, 256, 128, 8),
        (40960, 768, 1024, 32, 2),
        (24576, 1536, 256, 128, 8),
        (24576, 1536, 1024, 32, 2),
    ],
    ceiling=8192,
    repeats=9,
    tests=["cuda_attention", "cuda_experts", "cuda_short"],
    peer="cuda",
)
TOY = Sizes(
    common={"dim": 64, "heads": 2, "kv-heads": 1, "head-dim": 32, "vocab": 64, "seq-len": 8},
    moes={"fine": "--experts 8 --top-k 4 --expert-dim 16"},
    dense={},
    fits=[(1, 1)],
    steps=2,
    long_steps=2,
    layers=[(32, 64, 32, 4, 2)],
    ceiling=128,
    repeats=1,
    tests=["cuda_short"],
    peer="cpu",
)
