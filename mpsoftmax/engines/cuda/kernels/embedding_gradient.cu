// This shard's part of the gradient for the raw embeddings. `others` is the log-sum-exp of all
// shards' other logits, and `row_sum` the sum of the class rows that label smoothing needs.

extern "C" __global__ void embedding_gradient(
    const float* mean_rows, const float* row_sum, const float* reports, const float* others,
    const float* slopes, const float* weight, const int* label_lists, const float* x,
    const float* x_factors, float* gradient, int batch, int report_columns, float scale
) {
    const int row = warp_number(), start = row * WIDTH;
    if (row >= batch) return;
    const int label = Labels(label_lists, batch).closest[row];
    const float* slope = slopes + row * SLOPE_COLUMNS;
    const float share = expf(reports[row * report_columns + OTHERS] - others[row]);
    const float of_mean = slope[FOR_OTHERS] * share;
    float of_target = slope[FOR_TARGET];
    if (UNIT_ROWS && label >= 0) of_target *= inverse_length(weight + label * WIDTH);
    const auto for_x = [&](int column) {
        float sum = mean_rows[start + column] * of_mean;
        if (label >= 0) sum += weight[label * WIDTH + column] * of_target;
        if (SMOOTHING) sum += row_sum[column] * slope[FOR_SUM];
        return sum;
    };
    float radial = 0;
    if (UNIT_EMBEDDINGS) {
        for (int column = lane(); column < WIDTH; column += WARP)
            radial += for_x(column) * x[start + column];
        radial = over_warp(Sum(), radial) / (scale * scale);
    }
    for (int column = lane(); column < WIDTH; column += WARP)
        gradient[start + column] = (for_x(column) - x[start + column] * radial) * x_factors[row];
}
