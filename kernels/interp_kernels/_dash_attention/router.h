// Routing for a tile of queries that share a sequence and a KV head.
#pragma once

#include "product.h"
#include "storage.h"

// [batch, head, token, dim], with strides in numbers. The last is 1.
struct Heads {
    const char* data;
    i64 batch, head, token, dim;
};

// Packed by cpp_path.py, field for field.
struct Problem {
    Heads q, k, v, summaries;
    const i64* spans;  // [batch][origin, start, end], or null without padding
    Format format;
    i64 batch, kv_heads, group, queries, keys, dim, chunk, centered, threads;
    double scale, gamma, sigma, alpha;

    Matrix rows(const Heads& tensor, i64 sequence, i64 head, i64 token, i64 count) const {
        i64 size = size_of(format), offset = sequence * tensor.batch + head * tensor.head + token * tensor.token;
        return {tensor.data + offset * size, tensor.token * size, format, count, dim};
    }
};

constexpr real FLOOR = 1e-30;             // as in settings.py
constexpr int PANEL = BLOCK_VECTORS * W;  // summaries that are scored together
constexpr int BATCH = 24;                 // rows that are scored together

// Turns scores into entmax probabilities in place, by the method of entmax.py.
class Entmax {
    real* x;
    i64 count;
    real power;

    struct Sums { real mass, slope; };

    INLINE vec raised(vec e) const { return e > 0 ? exp_of(power * log_of(larger(e, splat(FLOOR)))) : vec{}; }

    Sums sums(real lift) const {
        vec mass{}, slope{};
        if (power == 2)
            for (i64 c = 0; c < count; c += W) {
                vec e = larger(load(x + c) + lift, vec{});
                mass += e * e, slope += e;
            }
        else
            for (i64 c = 0; c < count; c += W) {
                vec e = load(x + c) + lift, p = raised(e);
                mass += p, slope += e > 0 ? p / e : vec{};
            }
        return {sum_of(mass), sum_of(slope)};
    }

    real newton() const {
        real lift = 1;
        for (int round = 0; round < 50; round++) {
            auto [mass, slope] = sums(lift);
            real step = (mass - (power == 2 ? std::sqrt(mass) : std::pow(mass, 1 - 1 / power))) / slope;
            lift -= step;
            if (!(step > 8 * std::numeric_limits<real>::epsilon() * lift)) break;
        }
        return lift;
    }

    real bisection() const {
        real low = std::pow(real(count), -1 / power), high = 1;
        for (int round = 0; round < (SINGLE ? 32 : 60); round++) {
            real middle = std::sqrt(low) * std::sqrt(high);
            (sums(middle).mass < 1 ? low : high) = middle;
        }
        return high;
    }

  public:
    Entmax(real* scores, i64 count, double alpha) : x(scores), count(count), power(1 / (alpha - 1)) {}

    // `factor` is (alpha - 1) times whatever the scores still lack.
    void solve(real factor) {
        vec top = splat(-INF), poison{};
        for (i64 c = 0; c < count; c += W) {
            vec scores = load(x + c) * factor;
            poison += first_lanes(scores - scores, count - c, 0);  // NaN from a NaN or infinite score
            store(x + c, scores = first_lanes(scores, count - c, -INF));
            top = larger(top, scores);
        }
        real highest = max_of(top), invalid = sum_of(poison);
        for (i64 c = 0; c < count; c += W) store(x + c, load(x + c) - highest);
        real lift = power >= 1 ? newton() : bisection();
        for (i64 c = 0; c < count; c += W) {
            vec e = load(x + c) + lift;
            store(x + c, (e > 0 ? larger(power == 2 ? e * e : raised(e), splat(FLOOR)) : vec{}) + invalid);
        }
    }
};

// One token's routing. Its chunks are counted from the tile's `first_chunk`.
struct Route {
    i64 token, candidates;
    const real* probabilities;  // [group][pitch]
    i64 pitch;
    i64 count;
    const int* chunks;
    const real *weights, *biases;
};

class Router {
    Scratch query_memory, panel_memory, score_memory, weight_memory, bias_memory;
    std::vector<int> chosen;

  public:
    const Problem* p;
    i64 sequence, kv_head;
    i64 origin, start, end;  // the chunk grid's first position, and the span of real tokens
    i64 first, tokens;       // the tile's real queries
    i64 first_chunk, width;
    real* queries;  // [tokens * group][width], times the scale

    // Takes the real queries among [from, to), and says whether there are any.
    bool open(const Problem& problem, i64 pair, i64 from, i64 to) {
        p = &problem, sequence = pair / p->kv_heads, kv_head = pair % p->kv_heads, width = padded(p->dim);
        origin = start = 0, end = p->keys;
        if (const i64* span = p->spans) origin = span[3 * sequence], start = span[3 * sequence + 1], end = span[3 * sequence + 2];
        i64 cached = p->keys - p->queries;
        first = std::max(from, start - cached), tokens = std::min(to, end - cached) - first;
        if (tokens <= 0) return false;
        first_chunk = (start - origin) / p->chunk;
        queries = query_memory.reserve(tokens * p->group * width);
        read_tile(p->q, queries, p->scale);
        return true;
    }

    void read_tile(const Heads& tensor, real* to, real factor) const {
        for (i64 head = 0; head < p->group; head++) {
            Matrix from = p->rows(tensor, sequence, kv_head * p->group + head, first, tokens);
            for (i64 token = 0; token < tokens; token++)
                read_row(from.data + token * from.stride, p->format, p->dim, to + (token * p->group + head) * width, factor);
        }
    }

    bool few() const { return tokens * p->group <= FEW_ROWS; }
    i64 position(i64 token) const { return p->keys - p->queries + first + token; }
    i64 candidates(i64 token) const { return (position(token) - origin) / p->chunk - first_chunk; }

    // Where a row of the tile lies in a contiguous [batch, head, query].
    i64 place(i64 row) const {
        return ((sequence * p->kv_heads + kv_head) * p->group + row % p->group) * p->queries + first + row / p->group;
    }

    Matrix summaries(i64 chunk, i64 count) const {
        return p->rows(p->summaries, sequence, kv_head, first_chunk + chunk, count);
    }

    // Calls visit(Route) for each token in turn. Only a few tokens' scores exist at a time.
    template <class Visit>
    void route(Visit visit) {
        i64 most = candidates(tokens - 1), pitch = padded(most), together = std::max<i64>(BATCH / p->group, 1);
        real* panels = few() ? nullptr : panel_memory.reserve(ceil_div(most, PANEL) * PANEL * width);
        for (i64 c = 0; panels && c < most; c += PANEL) summaries(c, std::min<i64>(PANEL, most - c)).transpose_to(panels + c * width, PANEL);
        real* scores = score_memory.reserve(together * p->group * pitch);
        chosen.resize(pitch);
        for (i64 token = 0; token < tokens; token += together) {
            i64 count = std::min(together, tokens - token), needed = candidates(token + count - 1);
            for (i64 row = 0; row < count * p->group; row += BATCH) {
                i64 rows = std::min<i64>(BATCH, count * p->group - row);
                Spaced<BATCH> left(queries + (token * p->group + row) * width, width, rows);
                if (few())
                    dot_products(left, rows, summaries(0, needed).packed(panel_memory), needed, width, Spaced<BATCH>(scores, pitch, rows));
                for (i64 c = 0; panels && c < needed; c += PANEL) {
                    Spaced<BATCH> out(scores + row * pitch + c, pitch, rows);
                    Product{left.rows, 1, panels + c * width, PANEL, out, p->dim, false}.run(rows, std::min<i64>(PANEL, needed - c));
                }
            }
            for (i64 i = 0; i < count; i++) visit(select(token + i, scores + i * p->group * pitch, pitch));
        }
    }

  private:
    Route select(i64 token, real* scores, i64 pitch) {
        i64 size = candidates(token), count = 0;
        real *weights = weight_memory.reserve(pitch), *biases = bias_memory.reserve(pitch);
        for (i64 head = 0; size && head < p->group; head++)
            Entmax(scores + head * pitch, size, p->alpha).solve(p->gamma * (p->alpha - 1));
        for (i64 c = 0; c < size; c += W) {
            vec total{};
            for (i64 head = 0; head < p->group; head++) total += load(scores + head * pitch + c);
            store(biases + c, total / real(p->group));
        }
        for (i64 c = 0; c < size; c++) {  // without a branch, which would be mispredicted
            chosen[count] = c, weights[count] = biases[c];
            count += biases[c] != 0;
        }
        vec total{};
        for (i64 i = 0; i < count; i += W) {
            vec logs = log_of(first_lanes(load(weights + i), count - i, 1));
            store(biases + i, logs), total += logs;
        }
        if (p->centered && count) {
            real mean = sum_of(total) / count;
            for (i64 i = 0; i < count; i += W) store(biases + i, (load(biases + i) - mean) / real(p->sigma));
        }
        return {token, size, scores, pitch, count, chosen.data(), weights, biases};
    }
};
