// One batch row's logits in a block's product, which one thread block reads.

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

    // For row `blockIdx.x`, whose targets it hides. The arguments count in rows of the weight.
    __device__ Logits(operand_t* block, const float* biases, const int* label_lists, int per_row,
                      int first, int count, int padded_count)
        : products(block + int64_t(blockIdx.x) * padded_count), biases(biases),
          count(count / CENTERS) {
        const int* places = Labels(label_lists, gridDim.x * per_row).places + blockIdx.x * per_row;
        target = places[0] - first / CENTERS;
        if (!SEVERAL_LABELS) return;
        for (int i = threadIdx.x; i < per_row * CENTERS; i += blockDim.x) {
            const int column = places[i / CENTERS] * CENTERS + i % CENTERS - first;
            if (column >= 0 && column < count) narrow(MINUS_INFINITY, products[column]);
        }
        __syncthreads();
    }

    // The first target and the padding read as minus infinity.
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

// Takes more logits into a thread's `total`, which is relative to its own `top` so far.
// `highest` is of the unchanged logits, and is kept only where it can differ from `top`.
template <typename Weigh>
__device__ inline void add_exponentials(
    Pack<float, N> values, LogitFunction function, Weigh weigh, float& top, float& highest,
    float& total
) {
    float new_top = top;
    for (int i = 0; i < N; ++i) {
        if (LOGIT_FUNCTION || WEIGHTED) highest = fmaxf(highest, values.at[i]);
        function(values.at[i]);
        weigh(values.at[i], i);
        new_top = fmaxf(new_top, values.at[i]);
    }
    total *= __expf(top - new_top);
    for (int i = 0; i < N; ++i) total += __expf(values.at[i] - new_top);
    top = new_top;
}
