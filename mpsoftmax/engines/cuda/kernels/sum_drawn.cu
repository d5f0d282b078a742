// Estimates `merge_block`'s mean of the class rows from each batch row's draws.

extern "C" __global__ void sum_drawn(
    const float* weight, const int* drawn, const float* weights, float* mean_rows, int batch,
    int draws
) {
    const int row = warp_number();
    if (row >= batch) return;
    float* mean = mean_rows + row * WIDTH;
    for (int draw = 0; draw < draws; ++draw) {
        const float* vector = weight + drawn[row * draws + draw] * WIDTH;
        const float factor = weights[row * draws + draw] * (UNIT_ROWS ? inverse_length(vector) : 1);
        for (int column = lane(); column < WIDTH; column += WARP)
            mean[column] = (draw ? mean[column] : 0) + vector[column] * factor;
    }
}
