// The matrix products behind both kernels. Their rows are given as pointers, so they need not be adjacent.
#pragma once

#include "simd.h"

// The block that is summed in registers, leaving some free for one line of B and one number of A.
constexpr int BLOCK_ROWS = 6, BLOCK_VECTORS = REGISTERS / 8;

// C[i][:] = (or +=) the sum over k < depth of A[i][k * a_step] * B[k * pitch + :].
struct Product {
    const real* const* a;
    i64 a_step;
    const real* b;
    i64 pitch;
    real* const* c;
    i64 depth;
    bool add;
    // Rows to prefetch, one at each step of the first blocks, so that waiting for memory overlaps the arithmetic.
    const char* coming = nullptr;
    i64 coming_stride = 0;

    // `columns` is rounded up to whole vectors.
    void run(i64 rows, i64 columns) const {
        i64 vectors = ceil_div(columns, W);
        for (i64 vector = 0; vector < vectors; vector += BLOCK_VECTORS)
            for (i64 row = 0; row < rows; row += BLOCK_ROWS)
                fit<BLOCK_ROWS, BLOCK_VECTORS>(rows - row, vectors - vector, row, vector * W);
    }

  private:
    template <int Rows, int Vectors>
    INLINE void fit(i64 rows, i64 vectors, i64 row, i64 column) const {
        if constexpr (Rows > 1)
            if (rows < Rows) return fit<Rows - 1, Vectors>(rows, vectors, row, column);
        if constexpr (Vectors > 1)
            if (vectors < Vectors) return fit<Rows, Vectors - 1>(Rows, vectors, row, column);
        block<Rows, Vectors>(row, column);
    }

    template <int Rows, int Vectors>
    __attribute__((noinline)) void block(i64 row, i64 column) const {
        vec sums[Rows][Vectors];
        const real* left[Rows];
        real* out[Rows];
        UNROLL for (int i = 0; i < Rows; i++) {
            left[i] = a[row + i], out[i] = c[row + i] + column;
            UNROLL for (int j = 0; j < Vectors; j++) sums[i][j] = add ? load(out[i] + j * W) : vec{};
        }
        const real* right = b + column;
        const char* ahead = coming && !row ? coming + column * sizeof(real) : nullptr;
        for (i64 k = 0, at = 0; k < depth; k++, at += a_step, right += pitch) {
            if (ahead) {
                UNROLL for (int byte = 0; byte < Vectors * BYTES; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
                ahead += coming_stride;
            }
            vec line[Vectors];
            UNROLL for (int j = 0; j < Vectors; j++) line[j] = load_once(right + j * W);
            UNROLL for (int i = 0; i < Rows; i++) {
                vec factor = splat(left[i][at]);
                UNROLL for (int j = 0; j < Vectors; j++) sums[i][j] += factor * line[j];
            }
        }
        UNROLL for (int i = 0; i < Rows; i++)
            UNROLL for (int j = 0; j < Vectors; j++) store(out[i] + j * W, sums[i][j]);
    }
};

// Up to so many rows, `dot_products` is quicker than transposing B for a Product.
constexpr i64 FEW_ROWS = 6;

// C[i][j] = A[i][:] . B[j][:], for j below `count` rounded up to a whole vector. Rows of B are `width` apart.
// The matrix at `coming`, of B's size, is prefetched.
inline void dot_products(const real* const* a, i64 rows, const real* b, i64 count, i64 width, real* const* c,
                         const char* coming = nullptr, i64 coming_stride = 0) {
    for (i64 first = 0; first < count; first += W) {
        const real* right[W];
        UNROLL for (int j = 0; j < W; j++) right[j] = b + std::min<i64>(first + j, count - 1) * width;
        for (i64 i = 0; i < rows; i++) {
            for (i64 j = first + i; coming && j < first + W; j += rows)
                for (i64 byte = 0; byte < width * i64(sizeof(real)); byte += 64)
                    __builtin_prefetch(coming + j * coming_stride + byte, 0, 2);
            vec sums[W] = {};
            for (i64 k = 0; k < width; k += W) {
                vec left = load(a[i] + k);
                UNROLL for (int j = 0; j < W; j++) sums[j] += left * load(right[j] + k);
            }
            store(c[i] + first, sums_of(sums));
        }
    }
}

// Pointers to evenly spaced rows, in the form that Product takes.
template <int Count>
struct Spaced {
    real* rows[Count];
    Spaced(real* first, i64 pitch, i64 count = Count) {
        for (i64 i = 0; i < count; i++) rows[i] = first + i * pitch;
    }
    operator real* const*() const { return rows; }
};
