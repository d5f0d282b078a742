// What every kernel uses. launch.py defines the head's constants above this text.

typedef long long int64_t;

constexpr int WARP = 32;
#define MINUS_INFINITY __int_as_float(0xff800000)

__device__ inline float widen(float value) { return value; }
__device__ inline void narrow(float value, float& out) { out = value; }

// N neighbours that move to or from memory in one instruction.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
    T at[N];
};

template <int N, typename T>
__device__ inline Pack<float, N> load(const T* from) {
    const Pack<T, N> stored = *reinterpret_cast<const Pack<T, N>*>(from);
    Pack<float, N> values;
    for (int i = 0; i < N; ++i) values.at[i] = widen(stored.at[i]);
    return values;
}

template <int N, typename T>
__device__ inline void store(T* to, const Pack<float, N>& values) {
    Pack<T, N> stored;
    for (int i = 0; i < N; ++i) narrow(values.at[i], stored.at[i]);
    *reinterpret_cast<Pack<T, N>*>(to) = stored;
}

// Most kernels give each row of a matrix to one warp, whose lanes share out its columns.
__device__ inline int lane() { return threadIdx.x % WARP; }
__device__ inline int warp_number() { return blockDim.x / WARP * blockIdx.x + threadIdx.x / WARP; }

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Both reductions combine in a fixed order, and give every thread the same bits.
template <typename Combine>
__device__ inline float over_warp(Combine combine, float value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
    return value;
}

template <typename Combine>
__device__ inline float over_threads(Combine combine, float value) {
    __shared__ float of_warps[WARP];
    value = over_warp(combine, value);
    if (lane() == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < blockDim.x / WARP; ++warp) value = combine(value, of_warps[warp]);
    __syncthreads();
    return value;
}

// A vector too short to have a direction normalises to zero. NaN stays NaN.
__device__ inline float inverse_root(float square) {
    return square <= TINY_SQUARE ? 0.0f : rsqrtf(square);
}

// How many floats of a row with this many columns can move together.
__device__ constexpr int pack_size(int columns) { return columns % 4 ? 1 : 4; }

// One over the length of a row of WIDTH floats, computed by a warp.
__device__ inline float inverse_length(const float* row) {
    constexpr int N = pack_size(WIDTH);
    float square = 0;
#pragma unroll 4
    for (int column = lane() * N; column < WIDTH; column += WARP * N) {
        const auto values = load<N>(row + column);
        for (int i = 0; i < N; ++i) square += values.at[i] * values.at[i];
    }
    return inverse_root(over_warp(Sum(), square));
}

// How many of `size` ascending values are below `limit`, where `value(i)` is the i-th.
template <typename Value>
__device__ inline int count_below(int limit, int size, Value value) {
    int low = 0, high = size;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (value(middle) < limit) low = middle + 1;
        else high = middle;
    }
    return low;
}

// As in core/sampling.py.
__device__ inline int64_t scramble(unsigned long long counter) {
    const int64_t mixed = counter * 0xBF58476D1CE4E5B9ull;
    return int64_t((mixed ^ (mixed >> 31)) * 0x94D049BB133111EBull) >> 24;
}

// Whether a later centre's logit takes the place of the best so far. NaN stays NaN.
__device__ inline bool replaces(float logit, float best) { return logit > best || logit != logit; }

// The batch's labels as this shard sees them: the lists that batch.py stacks, in its order.
// They count in classes, each of which has CENTERS rows of the weight.
enum { CLOSEST_LIST = 5 };
struct Labels {
    const int *rows, *places, *sorted_rows, *order, *positives, *closest;

    __device__ Labels(const int* lists, int batch)
        : rows(lists), places(rows + batch), sorted_rows(places + batch),
          order(sorted_rows + batch), positives(order + batch),
          closest(lists + CLOSEST_LIST * batch) {}
};

// The columns of a shard's report, and those of the slopes: the loss's derivatives for the target's
// logit, for the log-sum-exp of the others and, with label smoothing, for the sum of all logits.
enum { OTHERS, COUNTED, TARGET, HIGHEST };
enum { FOR_TARGET, FOR_OTHERS, FOR_SUM, SLOPE_COLUMNS = 2 + SMOOTHING };

// log(e^a + e^b), for finite numbers or NaN.
__device__ inline float log_add_exp(float a, float b) {
    return fmaxf(a, b) + log1pf(expf(-fabsf(a - b)));
}
