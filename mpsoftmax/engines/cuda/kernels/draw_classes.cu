// For `gradient_samples`: draws classes by their probability from a block's (batch, padded_count)
// logits. One thread block takes one batch row, and reads it once.
//
// The draws lie at evenly spaced points of the row's running sum of exponentials. Each takes the
// place of an earlier block's draw with the chance that is this block's share of the sum so far.

#include "logits.cuh"

// In [0, 1).
__device__ inline float uniform(int64_t counter) {
    return (scramble(counter) & 0xffffff) / 16777216.0f;
}

// Is shown the terms of a sum in order, and stops at the one that holds a point of that sum.
// If rounding puts the point past the end, it stays at the last term that is not zero.
struct Search {
    float rest, within;

    __device__ bool moves_to(float term) {
        if (rest < 0 || !(term > 0)) return false;
        within = rest;
        rest -= term;
        return true;
    }
};

// `drawn` gets rows of the weight, and `weights` their logits' slopes over `draws`.
// `block_scores` is as in exponentials.cu, and `reports` does not yet have this block.
extern "C" __global__ void __launch_bounds__(1024) draw_classes(
    operand_t* block, const float* biases, const float* curriculum, const int* label_lists,
    float* block_scores, const float* reports, int* drawn, float* weights, int per_row, int first,
    int count, int padded_count, float limit, int report_columns, int draws, int64_t counter
) {
    __shared__ float totals[1024];
    const int row = blockIdx.x, step = blockDim.x * N, end = padded_count / CENTERS;
    Logits logits(block, biases, label_lists, per_row, first, count, padded_count);
    const LogitFunction function = {limit, curriculum + 2 * row};

    float top = FLOOR, highest = FLOOR, total = 0;
#pragma unroll 2
    for (int place = threadIdx.x * N; place < end; place += step)
        add_exponentials(logits.read(place), function, [](float&, int) {}, top, highest, total);
    const float shift = over_threads(Max(), top);
    highest = LOGIT_FUNCTION ? over_threads(Max(), highest) : shift;
    totals[threadIdx.x] = total * __expf(top - shift);
    total = over_threads(Sum(), totals[threadIdx.x]);
    const float of_block = total == 0 ? FLOOR : shift + logf(total);
    if (threadIdx.x == 0) {
        block_scores[2 * row] = of_block;
        block_scores[2 * row + 1] = highest;
    }

    const float share = 1 / (1 + expf(reports[row * report_columns + OTHERS] - of_block));
    const float start = uniform(counter + 2 * row), turn = uniform(counter + 2 * row + 1);
    for (int draw = threadIdx.x; draw < draws; draw += blockDim.x) {
        const int slot = row * draws + draw;
        if (first == 0) drawn[slot] = weights[slot] = 0;
        // Steps of the golden ratio spread the replaced draws evenly.
        const float chance = turn + draw * 0.618034f;
        if (!(total > 0 && chance - floorf(chance) < share)) continue;
        Search among_threads = {(draw + start) / draws * total};
        int owner = 0;
        for (int thread = 0; thread < blockDim.x && among_threads.rest >= 0; ++thread)
            if (among_threads.moves_to(totals[thread])) owner = thread;
        Search search = {among_threads.within};
        for (int place = owner * N; place < end && search.rest >= 0; place += step) {
            auto values = logits.read(place);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const float slope = function(values.at[i]);
                if (!search.moves_to(__expf(values.at[i] - shift))) continue;
                drawn[slot] = first + (place + i) * CENTERS + logits.closest[i];
                weights[slot] = slope / draws;
            }
        }
    }
}
