// Turns a block's (batch, padded_count) logits into exponentials, in place. One thread block takes
// one batch row, and reads it twice: the second reading mostly comes from the cache.
//
// A row's exponentials are scaled to add up to ROW_TOTAL, and are zero at its target. So neither
// they nor their product with the class rows can overflow in float16. Of a class's
// CENTERS columns, only the closest counts, and the others are zero too.

constexpr int N = 16 / sizeof(operand_t);

// A function of one non-target logit, which `engines/native.py` states plainly.
struct LogitFunction {
    enum { NONE, SOFTCAP, FILTER, CURRICULUM };
    float limit;              // the cap, the filter's threshold, or the margin's scale
    const float* curriculum;  // this row's threshold for a hard class, and the mean cosine

    // Changes `logit`, and returns the function's slope there.
    __device__ float operator()(float& logit) const {
        if (LOGIT_FUNCTION == SOFTCAP && logit != MINUS_INFINITY) {
            const float ratio = tanhf(logit / limit);
            logit = ratio * limit;
            return 1 - ratio * ratio;
        }
        if (LOGIT_FUNCTION == FILTER && logit > limit) return logit = 0;
        if (LOGIT_FUNCTION == CURRICULUM && logit > curriculum[0]) {
            const float cosine = logit / limit, factor = curriculum[1] + cosine;
            logit *= factor;
            return factor + cosine;
        }
        return 1;
    }
};

// Places and counts are in classes.
struct Logits {
    operand_t* products;
    const float* biases;
    int target, count;
    int closest[N];  // of the classes last read

    // The target and the padding read as minus infinity.
    __device__ Pack<float, N> read(int place) {
        Pack<float, N> values;
#pragma unroll
        for (int part = 0; part < CENTERS; ++part) {
            const auto columns = load<N>(products + place * CENTERS + part * N);
#pragma unroll
            for (int j = 0; j < N; ++j) {
                const int i = (part * N + j) / CENTERS, center = (part * N + j) % CENTERS;
                if (center == 0 || replaces(columns.at[j], values.at[i])) {
                    values.at[i] = columns.at[j];
                    closest[i] = center;
                }
            }
        }
        if (BIAS) {
            const auto offsets = load<N>(biases + place);
            for (int i = 0; i < N; ++i) values.at[i] += offsets.at[i];
        }
        if (unsigned(target - place) < N || place + N > count)
            for (int i = 0; i < N; ++i)
                if (place + i == target || place + i >= count) values.at[i] = MINUS_INFINITY;
        return values;
    }

    __device__ void write(int place, const Pack<float, N>& values) const {
#pragma unroll
        for (int part = 0; part < CENTERS; ++part) {
            Pack<float, N> columns;
#pragma unroll
            for (int j = 0; j < N; ++j) {
                const int i = (part * N + j) / CENTERS, center = (part * N + j) % CENTERS;
                columns.at[j] = center == closest[i] ? values.at[i] : 0.0f;
            }
            store(products + place * CENTERS + part * N, columns);
        }
    }
};

// `block_scores` gets each row's log-sum-exp within the block, and its highest unchanged logit.
// With WEIGHTED, the logits of a sample's places from `first_drawn` on gain `log_weight`.
extern "C" __global__ void __launch_bounds__(1024) exponentials(
    operand_t* block, const float* biases, const float* curriculum, const int* label_lists,
    float* block_scores, int first, int count, int padded_count, float limit, int first_drawn,
    float log_weight
) {
    const int row = blockIdx.x, batch = gridDim.x, step = blockDim.x * N;
    const int target = Labels(label_lists, batch).places[row] - first / CENTERS;
    Logits logits = {block + int64_t(row) * padded_count, biases, target, count / CENTERS};
    const LogitFunction function = {limit, curriculum + 2 * row};
    const auto weigh = [&](float& logit, int place) {
        if (WEIGHTED && first + place >= first_drawn) logit += log_weight;
    };

    // Each thread's total is relative to its own `top` so far.
    float top = FLOOR, highest = FLOOR, total = 0;
    int place = threadIdx.x * N;
#pragma unroll 2
    for (; place < padded_count / CENTERS; place += step) {
        auto values = logits.read(place);
        float new_top = top;
        for (int i = 0; i < N; ++i) {
            if (LOGIT_FUNCTION || WEIGHTED) highest = fmaxf(highest, values.at[i]);
            function(values.at[i]);
            weigh(values.at[i], place + i);
            new_top = fmaxf(new_top, values.at[i]);
        }
        total *= __expf(top - new_top);
        for (int i = 0; i < N; ++i) total += __expf(values.at[i] - new_top);
        top = new_top;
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
