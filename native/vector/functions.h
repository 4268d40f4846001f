// Vector forms of the functions that networks spend time in, each good to a few fp32 ULPs.
#pragma once

#include "simd.h"

namespace ge {

// Coefficients run from the highest power down.
template <class... Rest>
GE_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  Vec sum = splat(first);
  ((sum = sum * x + rest), ...);
  return sum;
}

// exp(r) - 1 for |r| <= ln(2) / 2, by its Taylor series.
GE_INLINE Vec small_expm1(Vec r) {
  return r + r * r * polynomial(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f);
}

// For x from -104 to 89.
GE_INLINE Vec exp_in_range(Vec x) {
  const Vec n = nearest_whole(x * 1.44269504f);
  // ln 2 in two parts, the first short enough that n times it is exact.
  const Vec r = (x - n * 0.693145752f) - n * 1.42860677e-6f;
  return times_power_of_two(small_expm1(r) + 1.0f, n);
}

// 2^r for |r| <= 1/2, by a minimax fit.
GE_INLINE Vec small_exp2(Vec r) {
  return polynomial(r, 1.32647271e-03f, 9.67151265e-03f, 5.55073374e-02f, 2.40222421e-01f,
                    6.93146978e-01f, 1.0f);
}

// For x from -87 to 87. Without fused multiply-add, it is as good only if x is an fp16 value.
GE_INLINE Vec short_exp(Vec x) {
  // log2(e) in two parts, the first short enough that such an x times it is exact.
  const Vec n = (x * 1.44269504f + 0x1.8p23f) - 0x1.8p23f;
  return times_power_of_two(small_exp2(x * 6.80877640e-5f + (x * 1.44262695f - n)), n);
}

GE_INLINE Vec exp(Vec x) {
  // Lanes that come out as zero are computed at 0: subnormal products are very slow.
  const Ints vanishes = x < -104.0f;
  return vanishes ? Vec{} : exp_in_range(vanishes ? Vec{} : at_most(x, splat(89.0f)));
}

// x / (1 + 2^(x * (cubic * x^2 + linear))).
GE_INLINE Vec gelu(Vec x, Vec cubic, Vec linear) {
  const Vec power = at_most(at_least(x * (x * x * cubic + linear), splat(-100.0f)), splat(128.0f));
  const Vec n = nearest_whole(power);
  return x / (1.0f + times_power_of_two(small_exp2(power - n), n));
}

GE_INLINE Vec expm1(Vec x) { return abs(x) < 0.34f ? small_expm1(x) : exp(x) - 1.0f; }

GE_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp(-abs(x));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

// Below e^-60, where fp16 has only 0, it is no longer right.
GE_INLINE Vec sigmoid_for_half(Vec x) {
  const Vec within = at_most(at_least(x, splat(-60.0f)), splat(60.0f));
  return 1.0f / (1.0f + short_exp(-within));
}

GE_INLINE Vec tanh(Vec x) {
  const Vec e = expm1(at_most(abs(x), splat(10.0f)) * 2.0f);
  return with_sign_of(x, e / (e + 2.0f));
}

// max(x, 0) + log(1 + e) with e = exp(-|x|), and log(1 + e) = 2 atanh(e / (2 + e)) as a series.
GE_INLINE Vec softplus(Vec x) {
  const Vec e = exp(-abs(x));
  const Vec s = e / (2.0f + e);
  const Vec series =
      polynomial(s * s, 2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.0f);
  return at_least(x, Vec{}) + s * series;
}

// Least-squares fits at Chebyshev nodes: erf(x) / x in x^2 on [0, 1], and log(erfc(x)) in
// x - 2.5 on [1, 4]. Past 4, erf is 1 in fp32.
GE_INLINE Vec erf(Vec x) {
  const Vec a = at_most(abs(x), splat(4.0f));
  const Vec near =
      a * polynomial(a * a, 7.88249711e-05f, -8.01885499e-04f, 5.18931194e-03f, -2.68543288e-02f,
                     1.12835975e-01f, -3.76126269e-01f, 1.12837917e+00f);
  const Vec far =
      1.0f - exp(polynomial(a - 2.5f, 1.61406161e-06f, -1.33093904e-05f, 7.73944255e-05f,
                            -4.20144568e-04f, 2.16516031e-03f, -1.08585170e-02f, -9.43893640e-01f,
                            -5.35268068e+00f, -7.80681528e+00f));
  return with_sign_of(x, a < 1.0f ? near : far);
}

}  // namespace ge
