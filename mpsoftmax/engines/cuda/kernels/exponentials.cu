// Turns a block's (batch, padded_count) logits into exponentials, in place. One thread block takes
// one batch row, and reads it twice: the second reading mostly comes from the cache.
//
// A row's exponentials are scaled to add up to ROW_TOTAL, and are zero at its target. So neither
// they nor their product with the class rows can overflow in float16. Of a class's
// CENTERS columns, only the closest counts, and the others are zero too.

#include "logits.cuh"

// `block_scores` gets each row's log-sum-exp within the block, and its highest unchanged logit.
// With WEIGHTED, the logits of a sample's places from `first_drawn` on gain `log_weight`.
extern "C" __global__ void __launch_bounds__(1024) exponentials(
    operand_t* block, const float* biases, const float* curriculum, const int* label_lists,
    float* block_scores, int per_row, int first, int count, int padded_count, float limit,
    int first_drawn, float log_weight
) {
    const int row = blockIdx.x, step = blockDim.x * N;
    Logits logits(block, biases, label_lists, per_row, first, count, padded_count);
    const LogitFunction function = {limit, curriculum + 2 * row};
    const auto weigh = [&](float& logit, int place) {
        if (WEIGHTED && first + place >= first_drawn) logit += log_weight;
    };

    float top = FLOOR, highest = FLOOR, total = 0;
    int place = threadIdx.x * N;
#pragma unroll 2
    for (; place < padded_count / CENTERS; place += step) {
        const auto weigh_here = [&](float& logit, int i) { weigh(logit, place + i); };
        add_exponentials(logits.read(place), function, weigh_here, top, highest, total);
    }
    const float shift = over_threads(Max(), top);
    highest = LOGIT_FUNCTION || WEIGHTED ? over_threads(Max(), highest) : shift;
    total = over_threads(Sum(), total * __expf(top - shift));
    // A row may have nothing but its target in this block.
    const float factor = total == 0 ? 0.0f : ROW_TOTAL / total;

    // Backwards, since what was read last is the likeliest to be in the cache.
#pragma unroll 2
    for (place -= step; place >= 0; place -= step) {
        auto values = logits.read(place);
        for (int i = 0; i < N; ++i) {
            const float slope = function(values.at[i]);
            weigh(values.at[i], place + i);
            values.at[i] = __expf(values.at[i] - shift) * factor * slope;
        }
        logits.write(place, values);
    }
    if (threadIdx.x == 0) {
        block_scores[2 * row] = total == 0 ? FLOOR : shift + logf(total);
        block_scores[2 * row + 1] = highest;
    }
}
