// RoPE's table of cosines and sines, and the factor of attention's scores, which a scaled RoPE may change.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"

// RoPE turns rotary_width channels of each head of q and k, starting at rotary_start. That is usually the whole head.
// GLM turns only its first half, and latent attention only its last rope_dim channels.
static inline size_t rotary_start(const Config *c) { return c->kv_rank ? c->head_dim : 0; }
static inline size_t rotary_width(const Config *c) {
    return c->kv_rank ? c->rope_dim : (size_t)((double)c->head_dim * c->rotary_fraction);
}

// DeepSeek's matrices give each of RoPE's pairs as neighbours, while we rotate the pairs' first channels with their
// second. This returns where our channel i comes from, among the `width` that are turned.
ALSO_IN_KERNELS static inline size_t rotary_source(size_t i, size_t width, bool interleaved) {
    if (!interleaved) return i;
    return i < width / 2 ? 2 * i : 2 * (i - width / 2) + 1;
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: scaled RoPE, which only a config.json asks for. To reach sequences `factor` times as long, each kind slows a
// pair of channels down by that factor. They differ in which pairs are spared, since the fast ones tell neighbouring
// tokens apart.

static inline double ramp(double x, double from, double to) { return fmin(fmax((x - from) / (to - from), 0), 1); }

// Returns the index of the pair that makes this many turns over the original length.
static inline double pair_with_turns(const Config *c, double turns) {
    const double wavelength = (double)c->rope_scaling.original_positions / turns;
    return (double)rotary_width(c) * log(wavelength / (2 * M_PI)) / (2 * log(c->rope_theta));
}

// Returns how far pair i is slowed down, from 0 for not at all to 1 for by the whole factor.
static inline double slowed_share(const Config *c, size_t i, double frequency) {
    const RopeScaling *s = &c->rope_scaling;
    if (s->type == LINEAR_ROPE) return 1; // Chen et al. 2023, "Position Interpolation"
    if (s->type == LLAMA3_ROPE) {
        const double turns = (double)s->original_positions * frequency / (2 * M_PI);
        return 1 - ramp(turns, s->low_freq_factor, s->high_freq_factor);
    }
    // Peng et al. 2023, "YaRN"
    double first = pair_with_turns(c, s->beta_fast);
    double last = pair_with_turns(c, s->beta_slow);
    first = fmax(s->truncate ? floor(first) : first, 0);
    last = fmin(s->truncate ? ceil(last) : last, (double)rotary_width(c) - 1);
    return ramp((double)i, first, last == first ? last + 0.001 : last);
}

// Attention over more keys is more diffuse, so YaRN also multiplies q and k by this.
static inline double yarn_sharpening(const RopeScaling *s, double mscale) {
    return s->factor <= 1 ? 1 : 1 + 0.1 * mscale * log(s->factor);
}

// Returns the factor of the table's cosines and sines.
static inline double rope_amplitude(const RopeScaling *s) {
    if (s->type != YARN_ROPE) return 1;
    if (s->attention_factor) return s->attention_factor;
    if (s->mscale && s->mscale_all_dim) return yarn_sharpening(s, s->mscale) / yarn_sharpening(s, s->mscale_all_dim);
    return yarn_sharpening(s, 1);
}

// ---------------------------------------------------------------------------------------------------------------------
// For both models

// Fills the table (T, rotary_width): for each position, the cosines of all its pairs and then their sines. The angles
// are rounded to float where transformers rounds them, since at long range an angle's last bit shows.
static inline void fill_rope_table(float *table, size_t T, const Config *c) {
    const size_t width = rotary_width(c);
    const float amplitude = (float)rope_amplitude(&c->rope_scaling);
#pragma omp parallel for
    for (size_t i = 0; i < width / 2; i++) {
        float frequency = 1 / powf((float)c->rope_theta, (float)(2 * i) / (float)width);
        if (c->rope_scaling.type) {
            const double share = slowed_share(c, i, frequency);
            frequency = (float)(frequency * (1 - share + share / c->rope_scaling.factor));
        }
        for (size_t t = 0; t < T; t++) {
            table[t * width + i] = cosf((float)t * frequency) * amplitude;
            table[t * width + width / 2 + i] = sinf((float)t * frequency) * amplitude;
        }
    }
}

// Returns what q @ k.T is multiplied by. The table reaches only the rotated channels, so DeepSeek's latent attention
// sharpens the scores here instead.
static inline float score_scale(const Config *c) {
    const float scale = c->attention_scale ? (float)c->attention_scale : 1 / sqrtf((float)qk_head_dim(c));
    const double sharpening = c->kv_rank ? yarn_sharpening(&c->rope_scaling, c->rope_scaling.mscale_all_dim) : 1;
    return scale * (float)(sharpening * sharpening);
}
