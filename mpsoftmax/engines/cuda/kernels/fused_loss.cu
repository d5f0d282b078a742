// Each row's loss and slopes from all shards' reports, a thread for each row. `FusedMargin` in
// core/engine.py describes the margin's four numbers.

extern "C" __global__ void fused_loss(
    const float* reports, float* losses, float* all_others, float* slopes, int shards, int batch,
    float scale, float cos_m, float sin_m, float threshold, float drop
) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= batch) return;
    float others = FLOOR, counted = 0, target = 0;
    for (int shard = 0; shard < shards; ++shard) {
        const float* report = reports + (shard * batch + row) * 3;
        others = log_add_exp(others, report[OTHERS]);
        counted += report[COUNTED];
        target += report[TARGET];
    }
    const float cosine = target / scale, sine_squared = (1 - cosine) * (1 + cosine);
    float margin_slope = 1;
    if (cosine > threshold) {
        const float ratio = inverse_root(sine_squared) * sin_m;
        target = (cosine * cos_m - sine_squared * ratio) * scale;
        margin_slope = cosine * ratio + cos_m;
    } else {
        target -= drop * scale;
    }
    const float gap = others - target, miss = counted / (1 + expf(-gap));
    losses[row] = log_add_exp(gap, 0) * counted;
    all_others[row] = others;
    slopes[row * SLOPE_COLUMNS + FOR_TARGET] = -miss * margin_slope;
    slopes[row * SLOPE_COLUMNS + FOR_OTHERS] = miss;
}
