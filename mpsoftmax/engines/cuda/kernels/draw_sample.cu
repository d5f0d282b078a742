// Partial FC's sample, a thread for each place. It equals `draw_sample` in core/sampling.py,
// and holds all the rows of each class.

// The remainder as Python takes it, never negative.
__device__ inline int64_t modulo(int64_t a, int64_t b) { return (a % b + b) % b; }

extern "C" __global__ void draw_sample(
    const int* label_lists, int* sample, int batch, int positive_count, int size, int shard_size,
    int64_t first_counter, int64_t last_counter
) {
    const int place = blockIdx.x * blockDim.x + threadIdx.x;
    const int* positives = Labels(label_lists, batch).positives;
    if (place >= size) return;
    const auto choose = [&](int chosen) {
        for (int center = 0; center < CENTERS; ++center)
            sample[place * CENTERS + center] = chosen * CENTERS + center;
    };
    if (place < positive_count) return choose(positives[place]);
    const int64_t pool = shard_size - positive_count, wanted = size - positive_count;
    const int64_t run = place - positive_count;
    const int64_t low = run * pool / wanted, length = (run + 1) * pool / wanted - low;
    const int64_t within_run = modulo(scramble(first_counter + place), length);
    const int rank = modulo(low + within_run + scramble(last_counter), pool);
    const auto negatives_before = [&](int i) { return positives[i] - i; };
    choose(rank + count_below(rank + 1, positive_count, negatives_before));
}
