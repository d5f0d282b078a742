// Lists the draws by their row of the weight, for `RowGradient`. `order` is what sorts them.

extern "C" __global__ void drawn_terms(
    const int* sorted_rows, const int* order, const float* weights, const float* reports,
    const float* others, const float* slopes, int* drawn_lists, float* drawn_slopes, int size,
    int draws, int per_row, int report_columns
) {
    const int place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place >= size) return;
    const int row = order[place] / draws;
    const float share = expf(reports[row * report_columns + OTHERS] - others[row]);
    drawn_lists[place] = sorted_rows[place];
    drawn_lists[size + place] = row * per_row;
    drawn_slopes[place] = weights[order[place]] * share * slopes[row * SLOPE_COLUMNS + FOR_OTHERS];
}
