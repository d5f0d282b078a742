// Gathers, normalises and narrows a block's class rows. Zeros pad them to (padded_count, STRIDE).

extern "C" __global__ void operand_rows(
    const float* __restrict__ weight, const float* bias, const int* sample,
    operand_t* __restrict__ operand, float* biases, int sampled, int first, int count,
    int padded_count
) {
    constexpr int N = pack_size(WIDTH);
    const int place = warp_number();
    if (place >= padded_count) return;
    const bool real = place < count;
    const int row = !real ? 0 : sampled ? sample[first + place] : first + place;
    const float* weights = weight + row * WIDTH;
    const float factor = UNIT_ROWS ? inverse_length(weights) : 1.0f;
#pragma unroll 4
    for (int column = lane() * N; column < STRIDE; column += WARP * N) {
        Pack<float, N> values = {};
        if (real && column < WIDTH) {
            values = load<N>(weights + column);
            for (int i = 0; i < N; ++i) values.at[i] *= factor;
        }
        store(operand + place * STRIDE + column, values);
    }
    if (BIAS && lane() == 0) biases[place] = bias[row];
}
