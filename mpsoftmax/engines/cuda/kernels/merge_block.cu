// Takes a block's scores into each batch row's report. If `weigh_rows`, it also takes the block's
// product into `mean_rows`: the mean of the class rows so far, weighted by the softmax.

extern "C" __global__ void merge_block(
    const float* block_scores, const operand_t* product, float* reports, float* mean_rows,
    int batch, int report_columns, int weigh_rows, int is_first
) {
    const int row = warp_number();
    if (row >= batch) return;
    float* report = reports + row * report_columns;
    const float before = report[OTHERS], of_block = block_scores[2 * row];
    const float after = log_add_exp(before, of_block);
    __syncwarp();
    if (lane() == 0) {
        report[OTHERS] = after;
        if (HIGHEST < report_columns)
            report[HIGHEST] = fmaxf(report[HIGHEST], block_scores[2 * row + 1]);
    }
    if (!weigh_rows) return;
    const float old_share = expf(before - after), new_share = expf(of_block - after) / ROW_TOTAL;
    for (int column = lane(); column < WIDTH; column += WARP) {
        float& mean = mean_rows[row * WIDTH + column];
        const float new_part = widen(product[row * STRIDE + column]) * new_share;
        mean = is_first ? new_part : mean * old_share + new_part;
    }
}
