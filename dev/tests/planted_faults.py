"""Bugs that tests plant in a copy of the source, to show that our checks would catch them.

Each edit replaces an anchor: a piece of code, not of a comment, that occurs exactly once in its file.
After changing the source, `pytest dev/tests/python/test_anchors.py` says within a second whether one has been lost.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    path: str
    anchor: str
    replacement: str  # in which {} stands for the anchor

    def apply(self, project):
        file = project / self.path
        source = file.read_text()
        assert source.count(self.anchor) == 1, f"{self.path} must have exactly one {self.anchor!r}"
        file.write_text(source.replace(self.anchor, self.replacement.replace("{}", self.anchor)))


# One build has all of these, and the environment variable FAULT picks one. If LATE is set too, the fault is off during
# the check at start, so that it is test_moe's tests that have to catch it.
FAULT_SWITCH = """
static bool checking_at_start;
static bool fault(const char *name) {
    return equal(environment("FAULT", ""), name) && !(checking_at_start && getenv("LATE"));
}
"""
GATES_OF_ONE = """
static const float *gates_of_one(const Experts &e) {
    static float *ones;
    if (!ones) {
        CUDA(cudaMalloc(&ones, sizeof(float) << 16));
        copy(ones, std::vector<float>(1 << 16, 1).data(), 1 << 16);
    }
    return e.rows.gate ? ones : nullptr;
}
"""
CUDA_FAULTS = {
    "the switch": Edit("moe/cuda/card.cuh", "static struct {\n    Card card;", FAULT_SWITCH + "{}"),
    "the switch, LATE": Edit("moe/cuda/buffers.inc", "m->head_chunk =", "checking_at_start = m->plan->stands_for; {}"),
    # The balancing loss has no gradient.
    "balancing": Edit("train_moe.cu", "m->plan->aux_loss * weight", '{} * !fault("balancing")'),
    # The experts' backward pass leaves out the factor of the gate.
    "gate": Edit("train_moe.cu", ".h = e.h, .gates =", '{} fault("gate") ? gates_of_one(e) :'),
    "gate, its ones": Edit("train_moe.cu", "struct SwigluBackward {", GATES_OF_ONE + "{}"),
    # One layer's expert gradients are not summed over the replicas.
    "replica": Edit(
        "train_moe.cu", "reduce_scatter(m->buckets", 'if (!fault("replica") || bucket != expert_bucket(1)) {}'
    ),
    # One layer's updated expert weights are not gathered.
    "stale": Edit(
        "train_moe.cu", "all_gather(m->buckets[bucket]", 'if (!fault("stale") || bucket != expert_bucket(1)) {}'
    ),
    # The weights' gradients are added to the previous step's ("kept"), or overwrite earlier micro-batches' ("lost").
    "kept and lost": Edit("train_moe.cu", ".add = dw.add", '.add = fault("kept") || (dw.add && !fault("lost"))'),
    # Attention looks into earlier documents.
    "documents": Edit(
        "train_moe.cu", ".scale = score_scale(c),\n            .positions =", '{} fault("documents") ? nullptr :'
    ),
    # The gradient of a linear layer's input leaves out the adapter's part.
    "adapter": Edit("moe/cuda/lora.cuh", "matmul(A_B, dx, true, lora.u,", 'if (!fault("adapter")) {}'),
    # Someone has changed attention's backward pass in train_moe.cu alone.
    "edit": Edit(
        "train_moe.cu", "attention_backward(m->attention,", 'if (fault("edit")) zero(m->s.dattended, 512); {}'
    ),
}

# This undoes the backward half of the worked example in docs/code.md, whose diff adds the anchor to train_moe.c.
FORGOTTEN_SLOPE = Edit("train_moe.c", "dz[e] *= 1 - z[e] * z[e] / 4;", "dz[e] *= 1;")
