// Normalises and scales the embeddings, and scores each against its label's class in float32.
// `peaks` gets each row's largest magnitude, and `reports` starts as that of no other class.
// The last of the label lists gets the weight's row of the label's closest centre, or -1.

extern "C" __global__ void prepare_batch(
    const float* embeddings, const float* weight, const float* bias, int* label_lists,
    float* x, operand_t* operand, float* x_factors, float* peaks, float* reports, int batch,
    int report_columns, float scale
) {
    const int row = warp_number();
    if (row >= batch) return;
    const int label = Labels(label_lists, batch).rows[row];
    const float* embedding = embeddings + row * WIDTH;
    const float factor = UNIT_EMBEDDINGS ? inverse_length(embedding) * scale : scale;
    float peak = BIAS;
    for (int column = lane(); column < STRIDE; column += WARP) {
        const float value = column < WIDTH ? embedding[column] * factor : 0.0f;
        narrow(value, operand[row * STRIDE + column]);
        if (column >= WIDTH) continue;
        x[row * WIDTH + column] = value;
        peak = fmaxf(peak, fabsf(value));
    }
    peak = over_warp(Max(), peak);
    float target = 0;
    int closest = -1;
    for (int center = 0; label >= 0 && center < CENTERS; ++center) {
        const float* weights = weight + (label * CENTERS + center) * WIDTH;
        float logit = 0;
        for (int column = lane(); column < WIDTH; column += WARP)
            logit += x[row * WIDTH + column] * weights[column];
        logit = over_warp(Sum(), logit);
        if (UNIT_ROWS) logit *= inverse_length(weights);
        if (center == 0 || replaces(logit, target)) {
            target = logit;
            closest = label * CENTERS + center;
        }
    }
    if (BIAS && label >= 0) target += bias[label];
    if (lane() > 0) return;
    label_lists[CLOSEST_LIST * batch + row] = closest;
    x_factors[row] = factor;
    peaks[row] = peak;
    float* report = reports + row * report_columns;
    report[OTHERS] = FLOOR;
    report[COUNTED] = label >= 0;
    report[TARGET] = target;
    if (HIGHEST < report_columns) report[HIGHEST] = FLOOR;
}
