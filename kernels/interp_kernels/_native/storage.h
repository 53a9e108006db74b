// Between tensors as torch stores them and the `real` rows that the kernels compute on.
#pragma once

#include "simd.h"

enum Format : i64 { NATIVE, BFLOAT16, FLOAT16 };  // as in build.py; 16-bit formats only where real is float
typedef std::uint16_t svec __attribute__((vector_size(2 * W)));

constexpr i64 size_of(Format format) { return format == NATIVE ? sizeof(real) : 2; }

// The numbers that bit patterns, one to a lane, stand for.
INLINE vec decoded(ivec bits, Format format) {
    if (format == NATIVE) return (vec)bits;
    if (format == BFLOAT16) return (vec)(bits << 16);
    ivec size = (bits & 0x7fff) << 13;
    vec subnormal = __builtin_convertvector(bits & 0x3ff, vec) * real(0x1p-24);
    ivec normal = size + (size >= (31 << 23) ? ivec{} + (224 << 23) : ivec{} + (112 << 23));
    return (vec)((size < (1 << 23) ? (ivec)subnormal : normal) | ((bits & 0x8000) << 16));
}

// The bit patterns of the nearest numbers in the format, ties to even.
INLINE ivec encoded(vec x, Format format) {
    ivec bits = (ivec)x;
    if (format == NATIVE) return bits;
    ivec sign = (bits >> 16) & 0x8000, size = (ivec)magnitude(x);
    if (format == BFLOAT16) return x != x ? ivec{} + 0x7fc0 : sign | ((size + 0x7fff + ((size >> 16) & 1)) >> 16);
    ivec normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    ivec subnormal = (ivec)(magnitude(x) + real(0.5)) - (ivec)splat(0.5);  // 0.5 has float16's smallest spacing
    ivec rounded = size < (113 << 23) ? subnormal : normal > 0x7c00 ? ivec{} + 0x7c00 : normal;
    return x != x ? ivec{} + 0x7e00 : sign | rounded;
}

INLINE vec read(const char* from, Format format, i64 count = W) {
    if (format == NATIVE) {
        vec x{};
        std::memcpy(&x, from, count * sizeof(real));
        return x;
    }
    svec bits{};
    std::memcpy(&bits, from, count * 2);
    return decoded(__builtin_convertvector(bits, ivec), format);
}

INLINE void write(char* to, ivec bits, Format format, i64 count = W) {
    if (format == NATIVE) {
        std::memcpy(to, &bits, count * sizeof(real));
    } else {
        svec narrow = __builtin_convertvector(bits, svec);
        std::memcpy(to, &narrow, count * 2);
    }
}

// Copies `count` numbers, times `factor`, and fills the last vector with zeros.
inline void read_row(const char* from, Format format, i64 count, real* to, real factor = 1) {
    i64 i = 0, size = size_of(format);
    for (; i + W <= count; i += W) store(to + i, read(from + i * size, format) * factor);
    if (i < count) store(to + i, read(from + i * size, format, count - i) * factor);
}

struct Matrix {
    const char* data;
    i64 stride;  // in bytes
    Format format;
    i64 rows, columns;

    // As [rows][padded(columns)]: the tensor's own memory if it has that form, or else a copy.
    const real* packed(Scratch& scratch) const {
        i64 width = padded(columns);
        if (format == NATIVE && columns == width && stride == width * i64(sizeof(real))) return (const real*)data;
        real* to = scratch.reserve(rows * width);
        for (i64 row = 0; row < rows; row++) read_row(data + row * stride, format, columns, to + row * width);
        return to;
    }

    // Writes [padded(columns)][padded(rows)], with lines `pitch` apart and zeros as padding.
    void transpose_to(real* to, i64 pitch) const {
        for (i64 row = 0; row < rows; row += W)
            for (i64 column = 0; column < columns; column += W) {
                const char* corner = data + row * stride + column * size_of(format);
                bool whole = row + W <= rows && column + W <= columns;
                if (whole && format == NATIVE) square<NATIVE>(corner, stride, to + column * pitch + row, pitch);
                else if (whole && format == BFLOAT16) square<BFLOAT16>(corner, stride, to + column * pitch + row, pitch);
                else {
                    real copy[W][W] = {};
                    for (i64 i = 0; i < std::min<i64>(W, rows - row); i++)
                        read_row(corner + i * stride, format, std::min<i64>(W, columns - column), copy[i]);
                    square<NATIVE>((const char*)copy, BYTES, to + column * pitch + row, pitch);
                }
            }
    }

  private:
    template <Format Stored>
    static void square(const char* from, i64 stride, real* to, i64 pitch) {
        vec lines[W];
        UNROLL for (int i = 0; i < W; i++) lines[i] = read(from + i * stride, Stored);
        transpose(lines);
        UNROLL for (int i = 0; i < W; i++) store(to + i * pitch, lines[i]);
    }
};
