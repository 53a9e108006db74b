// Vectors as wide as the target's registers, in the GCC and Clang vector extensions.
// The build defines REAL as float or double.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using real = REAL;
using i64 = std::int64_t;
constexpr bool SINGLE = sizeof(real) == 4;
using word = std::conditional_t<SINGLE, std::int32_t, std::int64_t>;

#if defined(__AVX512F__)
constexpr int BYTES = 64, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int BYTES = 32, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int BYTES = 16, REGISTERS = 32;
#else
constexpr int BYTES = 16, REGISTERS = 16;
#endif

constexpr int W = BYTES / sizeof(real);
constexpr real INF = std::numeric_limits<real>::infinity();
typedef real vec __attribute__((vector_size(BYTES)));
typedef word ivec __attribute__((vector_size(BYTES)));
using Lanes = std::make_integer_sequence<int, W>;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 padded(i64 count) { return ceil_div(count, W) * W; }

INLINE vec load(const real* from) {
    vec x;
    std::memcpy(&x, from, BYTES);
    return x;
}
// A load that the compiler cannot fold into, and so repeat for, each instruction that uses it.
INLINE vec load_once(const real* from) {
    vec x = load(from);
#if defined(__x86_64__)
    asm("" : "+v"(x));
#endif
    return x;
}
INLINE void store(real* to, vec x) { std::memcpy(to, &x, BYTES); }
INLINE vec splat(real x) { return x - vec{}; }
INLINE vec larger(vec a, vec b) { return a > b ? a : b; }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & std::numeric_limits<word>::max()); }

template <int... I>
INLINE ivec lane_numbers(std::integer_sequence<int, I...>) { return ivec{I...}; }

// x in the first `count` lanes, and `fill` in the rest.
INLINE vec first_lanes(vec x, i64 count, real fill) { return lane_numbers(Lanes{}) < word(count) ? x : splat(fill); }

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, ivec{__VA_ARGS__})
#endif

template <int Distance, int... I>
INLINE vec swapped(vec x, std::integer_sequence<int, I...>) { return SHUFFLE(x, x, (I ^ Distance)...); }

// Shuffles are quickest within the 16-byte cells of a register, or when they move whole cells.
constexpr int CELL = 16 / sizeof(real), CELLS = W / CELL;

// In each cell, half of a's numbers interleaved with the same half of b's.
template <int From, int... I>
INLINE vec zipped(vec a, vec b, std::integer_sequence<int, I...>) {
    return SHUFFLE(a, b, (I / CELL * CELL + From + I % CELL / 2 + I % 2 * W)...);
}

// Every other cell of a, then of b.
template <int From, int... I>
INLINE vec alternate_cells(vec a, vec b, std::integer_sequence<int, I...>) {
    return SHUFFLE(a, b, ((I / CELL * 2 + From) * CELL + I % CELL)...);
}

template <int Distance = W / 2>
INLINE real sum_of(vec x) {
    if constexpr (Distance == 0) return x[0];
    else return sum_of<Distance / 2>(x + swapped<Distance>(x, Lanes{}));
}

template <int Distance = W / 2>
INLINE real max_of(vec x) {
    if constexpr (Distance == 0) return x[0];
    else return max_of<Distance / 2>(larger(x, swapped<Distance>(x, Lanes{})));
}

template <int Distance, int... I>
INLINE vec blended(vec a, vec b, std::integer_sequence<int, I...>) { return SHUFFLE(a, b, (I & Distance ? I + W : I)...); }

// Lane i gets the sum of the lanes of lines[i], which are overwritten.
template <int Distance = W / 2>
INLINE vec sums_of(vec (&lines)[W]) {
    if constexpr (Distance == 0) return lines[0];
    else {
        UNROLL for (int i = 0; i < Distance; i++) {
            vec a = lines[i], b = lines[i + Distance];
            lines[i] = blended<Distance>(a, b, Lanes{}) + swapped<Distance>(blended<Distance>(b, a, Lanes{}), Lanes{});
        }
        return sums_of<Distance / 2>(lines);
    }
}

INLINE void transpose(vec (&square)[W]) {
    vec next[W];
    UNROLL for (int round = 1; round < CELL; round *= 2) {
        UNROLL for (int i = 0; i < W; i += 2) {
            int from = i / CELL * CELL + i % CELL / 2;
            next[i] = zipped<0>(square[from], square[from + CELL / 2], Lanes{});
            next[i + 1] = zipped<CELL / 2>(square[from], square[from + CELL / 2], Lanes{});
        }
        UNROLL for (int i = 0; i < W; i++) square[i] = next[i];
    }
    UNROLL for (int round = 1; round < CELLS; round *= 2) {
        UNROLL for (int i = 0; i < W / 2; i++) {
            int from = i / CELL * 2 * CELL + i % CELL;
            next[i] = alternate_cells<0>(square[from], square[from + CELL], Lanes{});
            next[i + W / 2] = alternate_cells<1>(square[from], square[from + CELL], Lanes{});
        }
        UNROLL for (int i = 0; i < W; i++) square[i] = next[i];
    }
}

// For x below 88. NaN stays NaN, and results under 2e-35 become 0, since subnormals stall some CPUs.
INLINE vec exp_of(vec x) {
    if constexpr (SINGLE) {
        constexpr real ROUNDER = 0x1.8p23 + 127;  // leaves round(x / ln 2), biased, in the low bits
        vec shifted = x * real(1.4426950408889634) + ROUNDER, whole = shifted - ROUNDER;
        vec r = x - whole * real(0.693359375) + whole * real(2.1219444005e-4);
        vec series = r * real(1. / 720) + real(1. / 120);
        series = (((series * r + real(1. / 24)) * r + real(1. / 6)) * r + real(0.5)) * r + 1;
        return x < -80 ? vec{} : (series * r + 1) * (vec)((ivec)shifted << 23);
    }
    for (int i = 0; i < W; i++) x[i] = std::exp(x[i]);
    return x;
}

// For positive normal x. NaN stays NaN.
INLINE vec log_of(vec x) {
    if constexpr (SINGLE) {
        ivec exponent = ((ivec)x - 0x3f3504f3) >> 23;  // so that the mantissa is in [sqrt(1/2), sqrt(2))
        vec mantissa = (vec)((ivec)x - (exponent << 23));
        vec s = (mantissa - 1) / (mantissa + 1), s2 = s * s;
        vec series = (((s2 * real(2. / 9) + real(2. / 7)) * s2 + real(2. / 5)) * s2 + real(2. / 3)) * s2 + 2;
        return s * series + __builtin_convertvector(exponent, vec) * real(0.6931471805599453) + (x - x);
    }
    for (int i = 0; i < W; i++) x[i] = std::log(x[i]);
    return x;
}

// Never outside [-1, 1], on which DIAL's bound rests.
INLINE vec tanh_of(vec x) {
    vec e = exp_of(-2 * magnitude(x)), size = (1 - e) / (1 + e);
    return x < 0 ? -size : size;
}

// Aligned working memory that only grows, so that a decode step allocates nothing.
class Scratch {
    struct alignas(64) Line { real numbers[64 / sizeof(real)]; };
    std::vector<Line> lines;

  public:
    real* reserve(i64 count) {
        size_t needed = ceil_div(count * sizeof(real), sizeof(Line)) + 1;
        if (lines.size() < needed) lines.resize(needed);
        return lines.data()->numbers;
    }
    real* filled(i64 count, real value) {
        real* data = reserve(count);
        std::fill_n(data, count, value);
        return data;
    }
};
