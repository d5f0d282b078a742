// Normalises and scales the embeddings, and scores each against its label's class in float32.
// `peaks` gets each row's largest magnitude, and `reports` starts as that of no other class.

extern "C" __global__ void prepare_batch(
    const float* embeddings, const float* weight, const float* bias, const int* label_lists,
    float* x, operand_t* operand, float* x_factors, float* peaks, float* reports, int batch,
    int report_columns, float scale
) {
    const int row = warp_number();
    if (row >= batch) return;
    const int label = Labels(label_lists, batch).rows[row];
    const float* embedding = embeddings + row * WIDTH;
    const float factor = UNIT_EMBEDDINGS ? inverse_length(embedding) * scale : scale;
    float peak = BIAS, target = 0;
    for (int column = lane(); column < STRIDE; column += WARP) {
        const float value = column < WIDTH ? embedding[column] * factor : 0.0f;
        narrow(value, operand[row * STRIDE + column]);
        if (column >= WIDTH) continue;
        x[row * WIDTH + column] = value;
        peak = fmaxf(peak, fabsf(value));
        if (label >= 0) target += value * weight[label * WIDTH + column];
    }
    peak = over_warp(Max(), peak);
    target = over_warp(Sum(), target);
    if (UNIT_ROWS && label >= 0) target *= inverse_length(weight + label * WIDTH);
    if (BIAS && label >= 0) target += bias[label];
    if (lane() > 0) return;
    x_factors[row] = factor;
    peaks[row] = peak;
    float* report = reports + row * report_columns;
    report[OTHERS] = FLOOR;
    report[COUNTED] = label >= 0;
    report[TARGET] = target;
    if (HIGHEST < report_columns) report[HIGHEST] = FLOOR;
}
