// The squared length of each class's gradient, so that the norm needs no stored gradient.

#include "row_gradient.cuh"

extern "C" __global__ void gradient_squares(
    const float* array, float* squares, const operand_t* product,
    const float* unit, const float* x, const float* slopes, const float* smoothing,
    const int* label_lists, const int* sample, const int* drawn_lists, const float* drawn_slopes,
    int drawn, int sampled, int batch, int first, int count
) {
    const int place = warp_number();
    if (place >= count) return;
    const int row = sampled ? sample[first + place] : first + place, start = row * COLUMNS;
    const GradientTerms terms = {
        product, unit, x, slopes, smoothing, label_lists, batch, drawn_lists, drawn_slopes, drawn};
    const RowGradient gradient(terms, array, row, place);
    float square = 0;
#pragma unroll 4
    for (int column = lane() * N; column < COLUMNS && !gradient.is_zero(); column += WARP * N) {
        const auto values = gradient.at(column, load<N>(array + start + column));
        for (int i = 0; i < N; ++i) square += values.at[i] * values.at[i];
    }
    square = over_warp(Sum(), square);
    if (lane() == 0) squares[first + place] = square;
}
