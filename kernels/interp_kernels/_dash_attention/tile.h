// Attention for a tile of queries, chunk by chunk: each chunk's keys and values are read once, and stay in the
// first-level cache while all the rows that chose the chunk pass by.
#pragma once

#include "router.h"

// A token's choice of a chunk.
struct Pick {
    int token;
    real bias, bias_gradient;
};

// Some (token, head) rows that chose one chunk.
struct Rows {
    i64 count = 0, widest = 0;
    i64 index[BATCH], visible[BATCH];  // the row in the tile, and how many of the chunk's keys it may see
    Pick* pick[BATCH];

    void point(real* base, i64 pitch, real** to) const {
        for (i64 i = 0; i < count; i++) to[i] = base + index[i] * pitch;
    }
};

class Tile : public Router {
  protected:
    std::vector<std::vector<Pick>> picks;  // by chunk, in the order of the tokens
    i64 chunks;

    void pick_chunks() {
        chunks = candidates(tokens - 1) + 1;
        if (i64(picks.size()) < chunks) picks.resize(chunks);
        for (i64 c = 0; c < chunks; c++) picks[c].clear();
        route([&](const Route& route) {
            for (i64 i = 0; i < route.count; i++) picks[route.chunks[i]].push_back({int(route.token), route.biases[i], 0});
            picks[route.candidates].push_back({int(route.token), 0, 0});
        });
    }

    // A chunk is cut down to its real tokens that the tile can see, so padding is never read.
    i64 first_key(i64 c) const { return std::max(start, origin + (first_chunk + c) * p->chunk); }
    Matrix chunk_of(const Heads& tensor, i64 c) const {
        i64 stop = std::min(origin + (first_chunk + c + 1) * p->chunk, position(tokens - 1) + 1);
        return p->rows(tensor, sequence, kv_head, first_key(c), stop - first_key(c));
    }
    i64 longest_chunk() const { return padded(std::min(p->chunk, p->keys)); }

    template <class Visit>
    void each_batch(i64 c, i64 keys, Visit visit) {
        Rows rows;
        i64 seen_by_first = position(0) + 1 - first_key(c);
        for (Pick& pick : picks[c])
            for (i64 head = 0; head < p->group; head++) {
                rows.index[rows.count] = pick.token * p->group + head, rows.pick[rows.count] = &pick;
                rows.visible[rows.count] = rows.widest = std::min(keys, seen_by_first + pick.token);
                if (++rows.count == BATCH) visit(rows), rows.count = 0;
            }
        if (rows.count) visit(rows);
    }
};

class Forward : public Tile {
    Scratch key_memory, value_memory, score_memory, mix_memory, top_memory, mass_memory;
    real *mixes, *tops, *masses;  // the running softmax of each row; a mass is a vector, summed at the end

    // Scores become exp(score + bias - top), after raising the row's top if they exceed it.
    INLINE void exponentiate(real* scores, i64 row, real bias, i64 visible, i64 widest) {
        for (i64 j = visible / W * W; j < widest; j += W) store(scores + j, first_lanes(load(scores + j), visible - j, -INF));
        vec highest = load(scores), mass = load(masses + row * W);
        for (i64 j = W; j < widest; j += W) highest = larger(highest, load(scores + j));
        if (real top = max_of(highest) + bias; top > tops[row]) {
            vec shrink = exp_of(splat(tops[row] - top));
            for (real* mix = mixes + row * width; mix < mixes + (row + 1) * width; mix += W) store(mix, load(mix) * shrink);
            mass *= shrink, tops[row] = top;
        }
        real shift = bias - tops[row];
        for (i64 j = 0; j < widest; j += W) {
            vec weights = exp_of(load(scores + j) + shift);
            store(scores + j, weights), mass += weights;
        }
        store(masses + row * W, mass);
    }

  public:
    // Attends to every `shares`-th chosen chunk, and writes the outputs and log-sum-exps over those.
    void run(i64 share, i64 shares, real* out, real* lse) {
        pick_chunks();
        i64 count = tokens * p->group, pitch = longest_chunk(), seen = 0;
        mixes = mix_memory.filled(count * width, 0);
        tops = top_memory.filled(count, -INF), masses = mass_memory.filled(count * W, 0);
        real* transposed = few() ? nullptr : key_memory.reserve(width * pitch);
        Spaced<BATCH> scores(score_memory.reserve(BATCH * pitch), pitch);
        auto next_from = [&](i64 c) {
            while (c < chunks && (picks[c].empty() || seen++ % shares != share)) c++;
            return c;
        };
        for (i64 c = next_from(0), next; c < chunks; c = next) {
            next = next_from(c + 1);  // which no hardware prefetcher could guess
            Matrix chunk = chunk_of(p->k, c), next_keys = chunk_of(p->k, std::min(next, chunks - 1));
            Matrix next_values = chunk_of(p->v, std::min(next, chunks - 1));
            if (transposed) chunk.transpose_to(transposed, pitch);
            const real* values = chunk_of(p->v, c).packed(value_memory);
            each_batch(c, chunk.rows, [&](const Rows& rows) {
                real *left[BATCH], *mixed[BATCH];
                rows.point(queries, width, left), rows.point(mixes, width, mixed);
                if (transposed)
                    Product{left, 1, transposed, pitch, scores, p->dim, false, next_keys.data, next_keys.stride}.run(rows.count, rows.widest);
                else
                    dot_products(left, rows.count, chunk.packed(key_memory), rows.widest, width, scores, next_keys.data, next_keys.stride);
                for (i64 i = 0; i < rows.count; i++)
                    exponentiate(scores.rows[i], rows.index[i], rows.pick[i]->bias, rows.visible[i], padded(rows.widest));
                Product{scores.rows, 1, values, width, mixed, rows.widest, true, next_values.data, next_values.stride}
                    .run(rows.count, width);
                next_keys.data = next_values.data = nullptr;
            });
        }
        for (i64 row = 0; row < count; row++) {
            real mass = sum_of(load(masses + row * W)), *mix = mixes + row * width;
            for (i64 i = 0; mass != 0 && i < width; i += W) store(mix + i, load(mix + i) / mass);
            std::copy_n(mix, p->dim, out + place(row) * p->dim);
            lse[place(row)] = tops[row] + std::log(mass);
        }
    }
};

// Packed by cpp_path.py. The gradients start at zero and have rows of `pitch` numbers, a multiple of any W.
struct Gradients {
    Heads out, out_gradient;
    const real* lse;
    real *q, *k, *v, *summaries;  // all but q have a leading axis of shares, which the caller sums
    i64 pitch, shares;
};

class Backward : public Tile {
    Scratch key_memory, value_memory, plain_key_memory, weight_memory, error_memory, gathered_memory;
    Scratch upstream_memory, sum_memory, expected_memory, lse_memory, summary_memory, router_memory;
    std::vector<int> cursors;
    real *upstream, *sums, *expected, *lses;  // by row: the gradients of out and of the scaled query, out . its gradient

    // to[key][:] += the sum over rows of factors[row][key] * source[row][:]
    void spread(const Rows& rows, real* factors, i64 pitch, const real* source, real* to, i64 to_pitch) {
        real* gathered = gathered_memory.reserve(BATCH * width);
        for (i64 i = 0; i < rows.count; i++)
            for (i64 j = 0; j < width; j += W) store(gathered + i * width + j, load(source + rows.index[i] * width + j));
        for (i64 key = 0; key < rows.widest; key += BATCH) {
            i64 count = std::min<i64>(BATCH, rows.widest - key);
            Spaced<BATCH> left(factors + key, 1, count), out(to + key * to_pitch, to_pitch, count);
            Product{left.rows, pitch, gathered, width, out, rows.count, true}.run(count, width);
        }
    }

    void through_chunk(i64 c, real* key_gradient, real* value_gradient, i64 gradient_pitch) {
        i64 pitch = longest_chunk();
        real *keys = key_memory.reserve(width * pitch), *values = value_memory.reserve(width * pitch);
        Spaced<BATCH> weights(weight_memory.reserve(BATCH * pitch), pitch), errors(error_memory.reserve(BATCH * pitch), pitch);
        Matrix chunk = chunk_of(p->k, c);
        chunk.transpose_to(keys, pitch), chunk_of(p->v, c).transpose_to(values, pitch);
        const real* plain_keys = chunk.packed(plain_key_memory);
        each_batch(c, chunk.rows, [&](const Rows& rows) {
            real *left[BATCH], *above[BATCH], *summed[BATCH];
            rows.point(queries, width, left), rows.point(upstream, width, above), rows.point(sums, width, summed);
            Product{left, 1, keys, pitch, weights, p->dim, false}.run(rows.count, rows.widest);
            Product{above, 1, values, pitch, errors, p->dim, false}.run(rows.count, rows.widest);
            for (i64 i = 0; i < rows.count; i++) {
                real shift = rows.pick[i]->bias - lses[rows.index[i]], mean = expected[rows.index[i]];
                vec total{};
                for (i64 j = 0; j < rows.widest; j += W) {
                    vec weight = exp_of(first_lanes(load(weights.rows[i] + j) + shift, rows.visible[i] - j, -INF));
                    vec error = weight * (load(errors.rows[i] + j) - mean);
                    store(weights.rows[i] + j, weight), store(errors.rows[i] + j, error), total += error;
                }
                rows.pick[i]->bias_gradient += sum_of(total);
            }
            Product{errors.rows, 1, plain_keys, width, summed, rows.widest, true}.run(rows.count, width);
            spread(rows, weights.rows[0], pitch, upstream, value_gradient, gradient_pitch);
            spread(rows, errors.rows[0], pitch, queries, key_gradient, gradient_pitch);
        });
    }

    // The formulas of `router_backward` in routing.py, over the support alone.
    void through_router(real* summary_gradient, i64 gradient_pitch) {
        const real* summary_rows = summaries(0, chunks - 1).packed(summary_memory);
        real *wanted = router_memory.reserve(2 * chunks), *slopes = wanted + chunks;
        cursors.assign(chunks, 0);
        route([&](const Route& route) {
            real mean = 0;
            for (i64 i = 0; i < route.count; i++) mean += wanted[i] = picks[route.chunks[i]][cursors[route.chunks[i]]++].bias_gradient;
            cursors[route.candidates]++;
            for (i64 i = 0; i < route.count; i++) {
                if (p->centered) wanted[i] = (wanted[i] - mean / route.count) / real(p->sigma);
                wanted[i] /= route.weights[i] * p->group;
            }
            for (i64 head = 0; head < p->group; head++) {
                real total = 0, weighted = 0;
                for (i64 i = 0; i < route.count; i++) {
                    real share = route.probabilities[head * route.pitch + route.chunks[i]];
                    slopes[i] = share <= FLOOR ? 0 : p->alpha == 1.5 ? std::sqrt(share) : std::pow(share, real(2 - p->alpha));
                    total += slopes[i], weighted += slopes[i] * wanted[i];
                }
                i64 row = (route.token * p->group + head) * width;
                for (i64 i = 0; i < route.count; i++) {
                    if (slopes[i] == 0) continue;
                    real factor = real(p->gamma) * slopes[i] * (wanted[i] - weighted / total);
                    const real* summary = summary_rows + route.chunks[i] * width;
                    real* gradient = summary_gradient + route.chunks[i] * gradient_pitch;
                    for (i64 j = 0; j < width; j += W) {
                        store(sums + row + j, load(sums + row + j) + factor * load(summary + j));
                        store(gradient + j, load(gradient + j) + factor * load(queries + row + j));
                    }
                }
            }
        });
    }

  public:
    void run(const Gradients& g, i64 share) {
        pick_chunks();
        i64 count = tokens * p->group, slot = (share * p->batch + sequence) * p->kv_heads + kv_head;
        upstream = upstream_memory.reserve(count * width), sums = sum_memory.reserve(count * width);
        expected = expected_memory.reserve(count), lses = lse_memory.reserve(count);
        read_tile(g.out_gradient, upstream, 1), read_tile(g.out, sums, 1);
        for (i64 row = 0; row < count; row++) {
            vec total{};
            for (i64 j = row * width; j < (row + 1) * width; j += W) total += load(upstream + j) * load(sums + j), store(sums + j, vec{});
            expected[row] = sum_of(total), lses[row] = g.lse[place(row)];
        }
        for (i64 c = 0; c < chunks; c++) {
            i64 offset = (slot * p->keys + first_key(c)) * g.pitch;
            if (!picks[c].empty()) through_chunk(c, g.k + offset, g.v + offset, g.pitch);
        }
        through_router(g.summaries + (slot * ((p->keys - 1) / p->chunk) + first_chunk) * g.pitch, g.pitch);
        for (i64 row = 0; row < count; row++)
            for (i64 j = 0; j < width; j += W) store(g.q + place(row) * g.pitch + j, load(sums + row * width + j) * real(p->scale));
    }
};
