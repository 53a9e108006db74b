// DashAttention on CPUs: the entry points, which cut the queries into tiles and hand those to threads.
#include <array>
#include <numeric>

#include "tile.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// A larger tile reuses each chunk more often, until its queries and outputs outgrow the second-level cache.
constexpr i64 TILE_BYTES = 256 << 10;

i64 tile_tokens(const Problem& p) {
    i64 fitting = TILE_BYTES / (p.group * padded(p.dim) * sizeof(real));
    i64 for_all_threads = ceil_div(p.queries * p.batch * p.kv_heads, 4 * p.threads);
    return std::min(p.queries, std::max<i64>(std::min(fitting, for_all_threads), 32));
}

template <class Packed>
Packed unpacked(const char* bytes) {
    Packed value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

// Joins softmaxes that each ran over a share of the chunks.
void merge(const Problem& p, i64 rows, i64 shares, const real* parts, const real* part_lses, real* out, real* lse) {
    for (i64 row = 0; row < rows; row++) {
        real top = std::numeric_limits<real>::lowest(), mass = 0;
        for (i64 share = 0; share < shares; share++) top = std::max(top, part_lses[share * rows + row]);
        for (i64 share = 0; share < shares; share++) mass += std::exp(part_lses[share * rows + row] - top);
        lse[row] = top + std::log(mass);
        std::fill_n(out + row * p.dim, p.dim, 0);
        for (i64 share = 0; mass != 0 && share < shares; share++) {
            real weight = std::exp(part_lses[share * rows + row] - top) / mass;
            for (i64 i = 0; i < p.dim; i++) out[row * p.dim + i] += weight * parts[(share * rows + row) * p.dim + i];
        }
    }
}

}  // namespace

// weights is [batch, kv_head, query, chunk], and starts at zero.
EXPORT void route(const char* problem, real* weights) {
    const Problem p = unpacked<Problem>(problem);
    i64 size = tile_tokens(p), pairs = p.batch * p.kv_heads, tasks = pairs * ceil_div(p.queries, size);
#pragma omp parallel for schedule(dynamic) num_threads(p.threads)
    for (i64 task = 0; task < tasks; task++) {
        static thread_local Router tile;
        i64 pair = task % pairs, from = task / pairs * size;
        if (!tile.open(p, pair, from, std::min(from + size, p.queries))) continue;
        tile.route([&](const Route& route) {
            real* row = weights + (pair * p.queries + tile.first + route.token) * ceil_div(p.keys, p.chunk);
            for (i64 i = 0; i < route.count; i++) row[tile.first_chunk + route.chunks[i]] = route.weights[i];
        });
    }
}

// out is [batch, head, query, dim] and lse [batch, head, query]. Rows of padding are left as they are.
EXPORT void forward(const char* problem, real* out, real* lse) {
    const Problem p = unpacked<Problem>(problem);
    i64 size = tile_tokens(p), pairs = p.batch * p.kv_heads, tiles = ceil_div(p.queries, size);
    // A decode step's few tiles may not divide among the threads. Their chunks are then shared out, 16 or more each.
    i64 even = pairs * tiles < 2 * p.threads ? std::min(p.threads / std::gcd(p.threads, pairs * tiles), ceil_div(2 * p.threads, pairs * tiles)) : 1;
    i64 shares = std::max<i64>(std::min(even, p.keys / p.chunk / 16), 1);
    i64 rows = pairs * p.group * p.queries, tasks = pairs * tiles * shares;
    Scratch part_memory, lse_memory;
    real* parts = shares == 1 ? out : part_memory.filled(shares * rows * p.dim, 0);
    real* part_lses = shares == 1 ? lse : lse_memory.filled(shares * rows, -INF);
#pragma omp parallel for schedule(dynamic) num_threads(p.threads)
    for (i64 task = 0; task < tasks; task++) {
        static thread_local Forward tile;
        i64 share = task % shares, pair = task / shares / tiles;
        i64 from = (tiles - 1 - task / shares % tiles) * size;  // the longest first
        if (tile.open(p, pair, from, std::min(from + size, p.queries)))
            tile.run(share, shares, parts + share * rows * p.dim, part_lses + share * rows);
    }
    if (shares > 1) merge(p, rows, shares, parts, part_lses, out, lse);
}

// `forward` for one token, whose key and value are first copied to the last of the problem's `keys` places.
EXPORT void step(const char* problem, const char* strides, const char* q, const char* k, const char* v, real* out, i64 keys, i64 threads) {
    Problem p = unpacked<Problem>(problem);
    p.q.data = q, p.keys = keys, p.threads = threads;
    const auto s = unpacked<std::array<i64, 8>>(strides);
    const Heads key{k, s[0], s[1], s[2], s[3]}, value{v, s[4], s[5], s[6], s[7]};
    for (i64 pair = 0; pair < p.batch * p.kv_heads; pair++)
        for (auto [to, from] : {std::pair{p.k, key}, {p.v, value}}) {
            i64 sequence = pair / p.kv_heads, head = pair % p.kv_heads;
            char* place = const_cast<char*>(p.rows(to, sequence, head, p.keys - 1, 1).data);
            std::memmove(place, p.rows(from, sequence, head, 0, 1).data, p.dim * size_of(p.format));
        }
    static thread_local Scratch lse;
    forward(reinterpret_cast<const char*>(&p), out, lse.reserve(p.batch * p.kv_heads * p.group));
}

// Each share of a pair's tiles sums into gradients of its own, so the result does not depend on timing.
EXPORT void backward(const char* problem, const char* gradients) {
    const Problem p = unpacked<Problem>(problem);
    const Gradients g = unpacked<Gradients>(gradients);
    i64 size = tile_tokens(p), tasks = p.batch * p.kv_heads * g.shares;
#pragma omp parallel for schedule(dynamic) num_threads(p.threads)
    for (i64 task = 0; task < tasks; task++) {
        static thread_local Backward tile;
        i64 share = task % g.shares;
        for (i64 from = share * size; from < p.queries; from += g.shares * size)
            if (tile.open(p, task / g.shares, from, std::min(from + size, p.queries))) tile.run(g, share);
    }
}
