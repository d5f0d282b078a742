// Writes a block's gradient to `out`, which has a row for each of its classes, or adds it there.

#include "row_gradient.cuh"

extern "C" __global__ void store_gradient(
    const float* __restrict__ array, float* __restrict__ out, const operand_t* product,
    const float* unit, const float* x, const float* slopes, const float* smoothing,
    const int* label_lists, const int* sample, const int* drawn_lists, const float* drawn_slopes,
    int drawn, int sampled, int batch, int first, int count, int add
) {
    const int place = warp_number();
    if (place >= count) return;
    const int row = sampled ? sample[first + place] : first + place, start = row * COLUMNS;
    const GradientTerms terms = {
        product, unit, x, slopes, smoothing, label_lists, batch, drawn_lists, drawn_slopes, drawn};
    const RowGradient gradient(terms, array, row, place);
#pragma unroll 4
    for (int column = lane() * N; column < COLUMNS; column += WARP * N) {
        auto values = gradient.at(column, load<N>(array + start + column));
        if (add) {
            const auto earlier = load<N>(out + place * COLUMNS + column);
            for (int i = 0; i < N; ++i) values.at[i] += earlier.at[i];
        }
        store(out + place * COLUMNS + column, values);
    }
}
