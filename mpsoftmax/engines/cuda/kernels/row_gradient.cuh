// One row's gradient, finished by a warp from the block's product or, with DRAWN, from the draws.
// With OF_BIAS the array is the bias, taken as a matrix of one column.

constexpr int COLUMNS = OF_BIAS ? 1 : WIDTH, FIRST_COLUMN = OF_BIAS ? WIDTH : 0;
constexpr int N = pack_size(COLUMNS);

// What the classes of a block share.
struct GradientTerms {
    const operand_t* product;
    const float *unit, *x, *slopes, *smoothing;
    const int* label_lists;
    int batch;
    // The drawn rows in order, and after them each one's row of `x`.
    const int* drawn_lists;
    const float* drawn_slopes;
    int drawn;
};

class RowGradient {
public:
    // It is `row` of `array` and `place` of the block.
    __device__ RowGradient(const GradientTerms& terms, const float* array, int row, int place)
        : terms(terms), labels(terms.label_lists, terms.batch), row(row),
          unit(DRAWN ? 0 : *terms.unit),
          product(terms.product + place * GRADIENT_STRIDE + FIRST_COLUMN) {
        const auto sorted = [&](int i) { return labels.sorted_rows[i]; };
        first_label = count_below(row / CENTERS, terms.batch, sorted);
        is_target = has_label(first_label);
        if (DRAWN)
            first_draw = count_below(row, terms.drawn, [&](int i) { return terms.drawn_lists[i]; });
        if (!UNIT_ROWS || is_zero()) return;
        float square = 0, dot = 0;
#pragma unroll 4
        for (int column = lane() * N; column < COLUMNS; column += WARP * N) {
            const auto w = load<N>(array + row * COLUMNS + column), gradient = of_operand(column);
            for (int i = 0; i < N; ++i) {
                square += w.at[i] * w.at[i];
                dot += w.at[i] * gradient.at[i];
            }
        }
        inverse_length = inverse_root(over_warp(Sum(), square));
        radial = over_warp(Sum(), dot) * inverse_length * inverse_length;
    }

    __device__ bool is_zero() const {
        return DRAWN && !SMOOTHING && !is_target && !has_draw(first_draw);
    }

    // The gradient for the weights `w` at `column`, back through their normalisation.
    __device__ Pack<float, N> at(int column, const Pack<float, N>& w) const {
        auto gradient = of_operand(column);
        if (UNIT_ROWS)
            for (int i = 0; i < N; ++i)
                gradient.at[i] = (gradient.at[i] - w.at[i] * radial) * inverse_length;
        return gradient;
    }

private:
    __device__ bool has_label(int number) const {
        return number < terms.batch && labels.sorted_rows[number] == row / CENTERS;
    }

    __device__ bool has_draw(int number) const {
        return DRAWN && number < terms.drawn && terms.drawn_lists[number] == row;
    }

    __device__ void add(Pack<float, N>& gradient, int sample, float slope, int column) const {
        for (int i = 0; i < N; ++i)
            gradient.at[i] += OF_BIAS ? slope : terms.x[sample * WIDTH + column + i] * slope;
    }

    // The product's part, plus a term for each sample of this class, in the batch's order.
    __device__ Pack<float, N> of_operand(int column) const {
        auto gradient = DRAWN ? Pack<float, N>{} : load<N>(product + column);
        for (int i = 0; i < N; ++i) {
            gradient.at[i] *= unit;
            if (SMOOTHING) gradient.at[i] += terms.smoothing[FIRST_COLUMN + column + i];
        }
        for (int number = first_label; is_target && has_label(number); ++number) {
            const int sample = labels.order[number];
            if (CENTERS > 1 && labels.closest[sample] != row) continue;
            add(gradient, sample, terms.slopes[sample * SLOPE_COLUMNS + FOR_TARGET], column);
        }
        for (int number = first_draw; has_draw(number); ++number) {
            const int sample = terms.drawn_lists[terms.drawn + number];
            add(gradient, sample, terms.drawn_slopes[number], column);
        }
        return gradient;
    }

    const GradientTerms terms;
    const Labels labels;
    const int row;
    const float unit;
    const operand_t* product;
    int first_label, first_draw = 0;
    bool is_target;
    float inverse_length = 0, radial = 0;
};
