// DIAL on CPUs. A block of rows is read from memory once, and everything else happens in the cache.
#include "product.h"
#include "storage.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr int BLOCK = 12;       // rows; at d = 4096 a block's two buffers and D both ways fill a 1 MB cache
constexpr real EPSILON = 1e-6;  // as in reference.py

// Packed by cpp_path.py, field for field.
struct Problem {
    const char* hidden;
    i64 stride;
    const real *directions, *ceiling, *throttle;
    Format format;
    i64 rows, dim, rank, rms, strict, shares;
};

// D both ways round, padded to whole vectors. Made once for all threads.
struct Weights {
    i64 width, pitch, narrow;
    const real* down;    // [dim][narrow]
    real *up, *ceiling;  // [narrow][pitch] and [width]

    // The pitch is kept off the powers of two, at which rows would evict each other from the cache.
    explicit Weights(const Problem& p) : width(padded(p.dim)), pitch(width + W), narrow(padded(p.rank)) {
        static thread_local Scratch down_memory, up_memory, ceiling_memory;
        Matrix directions{(const char*)p.directions, p.rank * i64(sizeof(real)), NATIVE, p.dim, p.rank};
        down = directions.packed(down_memory);
        directions.transpose_to(up = up_memory.reserve(narrow * pitch), pitch);
        read_row((const char*)p.ceiling, NATIVE, p.dim, ceiling = ceiling_memory.reserve(width));
    }
};

// Rows of h, with z = D^T phi(h) and x = D z.
struct Block {
    const Problem& p;
    const Weights& w;
    Spaced<BLOCK> h, x, z;
    real inverse[BLOCK];  // phi(h) = inverse * h
    i64 count = 0;

    Block(const Problem& p, const Weights& w, Scratch& wide, Scratch& narrow)
        : p(p), w(w), h(wide.reserve(2 * BLOCK * w.pitch), w.pitch), x(h.rows[0] + BLOCK * w.pitch, w.pitch),
          z(narrow.reserve(BLOCK * w.narrow), w.narrow) {}

    void open(i64 first) {
        count = std::min<i64>(BLOCK, p.rows - first);
        for (i64 i = 0; i < count; i++) {
            read_row(p.hidden + (first + i) * p.stride * size_of(p.format), p.format, p.dim, h.rows[i]);
            vec squares{};
            for (i64 j = 0; p.rms && j < w.width; j += W) squares += load(h.rows[i] + j) * load(h.rows[i] + j);
            inverse[i] = p.rms ? 1 / std::sqrt(sum_of(squares) / p.dim + EPSILON) : 1;
        }
        Product{h.rows, 1, w.down, w.narrow, z, p.dim, false}.run(count, p.rank);
        for (i64 i = 0; i < count; i++)
            for (i64 j = 0; j < w.narrow; j += W) store(z.rows[i] + j, load(z.rows[i] + j) * inverse[i]);
        Product{z.rows, 1, w.up, w.pitch, x, p.rank, false}.run(count, p.dim);
    }
};

// `held_within` of reference.py. The next number in size has the next bit pattern.
INLINE ivec held_within(ivec bits, vec h, vec limit, Format format) {
    vec out = decoded(bits, format);
    word sign = format == NATIVE ? std::numeric_limits<word>::min() : 0x8000;
    ivec stepped = (out > h) == (out > 0) ? bits - 1 : bits + 1;
    stepped = out == 0 ? (encoded(h, format) & sign) + 1 : stepped;
    return (magnitude(out - h) >= magnitude(limit)) & (out != h) ? stepped : bits;
}

// Calls bits_at(j) for each vector of a row, and stores what it returns.
template <class Bits>
INLINE void write_row(const Problem& p, char* tensor, i64 row, Bits bits_at) {
    i64 j = 0, size = size_of(p.format);
    char* to = tensor + row * p.dim * size;
    for (; j + W <= p.dim; j += W) write(to + j * size, bits_at(j), p.format);
    if (j < p.dim) write(to + j * size, bits_at(j), p.format, p.dim - j);
}

// to[r][:] += the sum over a block's rows of narrow[row][r] * wide[row][:]
void add_outer(const Block& block, real* narrow, const real* wide, real* to, i64 to_pitch) {
    for (i64 r = 0; r < block.p.rank; r += BLOCK) {
        i64 count = std::min<i64>(BLOCK, block.p.rank - r);
        Spaced<BLOCK> left(narrow + r, 1, count), out(to + r * to_pitch, to_pitch, count);
        Product{left.rows, block.w.narrow, wide, block.w.pitch, out, block.count, true}.run(count, block.p.dim);
    }
}

Problem unpacked(const char* bytes) {
    Problem problem;
    std::memcpy(&problem, bytes, sizeof problem);
    return problem;
}

// Each share is one run of whole blocks.
i64 share_start(const Problem& p, i64 share) { return ceil_div(p.rows, BLOCK) * share / p.shares * BLOCK; }

}  // namespace

EXPORT void forward(const char* problem, char* out) {
    const Problem p = unpacked(problem);
    const Weights w(p);
#pragma omp parallel for if (p.shares > 1)
    for (i64 share = 0; share < p.shares; share++) {
        static thread_local Scratch wide, narrow;
        Block block(p, w, wide, narrow);
        for (i64 first = share_start(p, share); first < share_start(p, share + 1); first += BLOCK) {
            block.open(first);
            for (i64 i = 0; i < block.count; i++)
                write_row(p, out, first + i, [&](i64 j) __attribute__((always_inline)) {
                    vec h = load(block.h.rows[i] + j), limit = p.throttle[first + i] * load(w.ceiling + j);
                    ivec bits = encoded(h + limit * tanh_of(load(block.x.rows[i] + j)), p.format);
                    return p.strict ? held_within(bits, h, limit, p.format) : bits;
                });
        }
    }
}

// gradient is contiguous. sums is [shares][rank + 1][pitch] and starts at zero: the gradients of D^T, then of the ceiling.
EXPORT void backward(const char* problem, const char* gradient, char* dhidden, real* dthrottle, real* sums, i64 pitch) {
    const Problem p = unpacked(problem);
    const Weights w(p);
#pragma omp parallel for if (p.shares > 1)
    for (i64 share = 0; share < p.shares; share++) {
        static thread_local Scratch wide, narrow, upstream_memory, dz_memory;
        Block block(p, w, wide, narrow);
        Spaced<BLOCK> upstream(upstream_memory.reserve(BLOCK * w.pitch), w.pitch), dz(dz_memory.reserve(BLOCK * w.narrow), w.narrow);
        real *ddirections = sums + share * (p.rank + 1) * pitch, *dceiling = ddirections + p.rank * pitch;
        for (i64 first = share_start(p, share); first < share_start(p, share + 1); first += BLOCK) {
            block.open(first);
            for (i64 i = 0; i < block.count; i++) {  // x becomes its own gradient
                read_row(gradient + (first + i) * p.dim * size_of(p.format), p.format, p.dim, upstream.rows[i]);
                real throttle = p.throttle[first + i];
                vec total{};
                for (i64 j = 0; j < w.width; j += W) {
                    vec y = tanh_of(load(block.x.rows[i] + j)), above = load(upstream.rows[i] + j), ceiling = load(w.ceiling + j);
                    total += above * y * ceiling;
                    store(dceiling + j, load(dceiling + j) + above * y * throttle);
                    store(block.x.rows[i] + j, above * ceiling * throttle * (1 - y * y));
                }
                dthrottle[first + i] = sum_of(total);
            }
            Product{block.x.rows, 1, w.down, w.narrow, dz, p.dim, false}.run(block.count, p.rank);
            real radial[BLOCK];  // the part of phi's gradient along h, which the norm removes
            for (i64 i = 0; i < block.count; i++) {
                real along = 0;
                for (i64 r = 0; r < p.rank; r++) along += block.z.rows[i][r] * (dz.rows[i][r] *= block.inverse[i]);
                radial[i] = p.rms ? along * block.inverse[i] / p.dim : 0;
            }
            add_outer(block, block.z.rows[0], block.x.rows[0], ddirections, pitch);
            add_outer(block, dz.rows[0], block.h.rows[0], ddirections, pitch);
            Product{dz.rows, 1, w.up, w.pitch, upstream, p.rank, true}.run(block.count, p.dim);
            for (i64 i = 0; i < block.count; i++)
                write_row(p, dhidden, first + i, [&](i64 j) __attribute__((always_inline)) {
                    return encoded(load(upstream.rows[i] + j) - radial[i] * load(block.h.rows[i] + j), p.format);
                });
        }
    }
}
