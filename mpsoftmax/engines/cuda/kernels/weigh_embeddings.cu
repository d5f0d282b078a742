// The operand of a block's weight-gradient product: each embedding times the factor that turns its
// row's exponentials into derivatives. With a bias, the column after the last stands for a 1.
//
// All rows share one more factor, which puts a bound on the product. So float16 neither overflows
// nor loses small gradients. The product is the gradient divided by `unit`.

// It leaves room for CurricularFace's slopes, of up to 3, which multiply the exponentials.
constexpr float PRODUCT_BOUND = 16384;

extern "C" __global__ void weigh_embeddings(
    const float* x, const float* peaks, const float* block_scores, const float* others,
    const float* slopes, operand_t* operand, float* unit, int batch
) {
    const auto factor_of = [&](int row) {
        return slopes[row * SLOPE_COLUMNS + FOR_OTHERS] * expf(block_scores[2 * row] - others[row]);
    };
    float bound = 0;
    for (int row = threadIdx.x; row < batch; row += blockDim.x)
        bound += fabsf(factor_of(row)) * peaks[row];
    bound = fmaxf(over_threads(Sum(), bound), 1e-30f);
    if (blockIdx.x == 0 && threadIdx.x == 0) *unit = bound / PRODUCT_BOUND;

    for (int row = warp_number(); row < batch; row += gridDim.x * blockDim.x / WARP) {
        const float factor = factor_of(row) / bound * (PRODUCT_BOUND / ROW_TOTAL);
        for (int column = lane(); column < GRADIENT_STRIDE; column += WARP) {
            const float value = column < WIDTH ? x[row * WIDTH + column] : BIAS && column == WIDTH;
            narrow(value * factor, operand[row * GRADIENT_STRIDE + column]);
        }
    }
}
