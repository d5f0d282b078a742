// Applies a block's gradient without storing it. As in MXNet's SGD, the velocity is the step.

#include "row_gradient.cuh"

extern "C" __global__ void sgd_update(
    float* __restrict__ array, float* __restrict__ velocity, const operand_t* __restrict__ product,
    const float* unit, const float* x, const float* slopes, const float* smoothing,
    const int* label_lists, const int* sample, const int* drawn_lists, const float* drawn_slopes,
    int drawn, int sampled, int batch, int first, int count,
    int has_velocity, float learning_rate, float momentum, float weight_decay,
    float gradient_scale, float gradient_limit
) {
    const int place = warp_number();
    if (place >= count) return;
    const int row = sampled ? sample[first + place] : first + place, start = row * COLUMNS;
    const GradientTerms terms = {
        product, unit, x, slopes, smoothing, label_lists, batch, drawn_lists, drawn_slopes, drawn};
    const RowGradient gradient(terms, array, row, place);
    if (gradient.is_zero() && !has_velocity && weight_decay == 0) return;
#pragma unroll 4
    for (int column = lane() * N; column < COLUMNS; column += WARP * N) {
        auto w = load<N>(array + start + column);
        auto step = has_velocity ? load<N>(velocity + start + column) : Pack<float, N>{};
        const auto values = gradient.at(column, w);
        for (int i = 0; i < N; ++i) {
            float g = values.at[i] * gradient_scale;
            if (fabsf(g) > gradient_limit) g = copysignf(gradient_limit, g);
            step.at[i] = momentum * step.at[i] - learning_rate * (g + weight_decay * w.at[i]);
            w.at[i] += step.at[i];
        }
        if (has_velocity) store(velocity + start + column, step);
        store(array + start + column, w);
    }
}
