// Sums along a row, and the tasks that take rows. One task owns each sum, so its order never
// depends on the number of threads.
#pragma once

#include "simd.h"

namespace ge {

using Doubles = double __attribute__((vector_size(kLanes * 8)));

// Sums term(0) .. term(count - 1) lane by lane. Short fp32 runs go into doubles, so that the
// error does not grow with the count.
template <class Term>
GE_INLINE void sum_lanes(Index count, Doubles& totals, Term term) {
  for (Index start = 0; start < count; start += 32) {
    const Index end = std::min(count, start + 32);
    Vec even{}, odd{};
    Index i = start;
    for (; i + 2 <= end; i += 2) even += term(i), odd += term(i + 1);
    if (i < end) even += term(i);
    totals += __builtin_convertvector(even + odd, Doubles);
  }
}

// The sum of term(x) over a row, where term(filler) is zero.
template <class Element, class Term>
GE_INLINE double sum_row(const Element* row, Index size, float filler, Term term) {
  const Index whole = size / kLanes;
  const Vec tail = term(load_some(row + whole * kLanes, size % kLanes, filler));
  Doubles totals = __builtin_convertvector(tail, Doubles);
  sum_lanes(whole, totals, [&](Index i) { return term(load(row + i * kLanes)); });
  double sums[kLanes];
  std::memcpy(sums, &totals, sizeof sums);
  GE_UNROLLED_FOR (int half = kLanes / 2; half > 0; half /= 2)
    GE_UNROLLED_FOR (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  return sums[0];
}

template <class Element>
GE_INLINE double sum_row(const Element* row, Index size) {
  return sum_row(row, size, 0.0f, [](Vec x) { return x; });
}

template <class Body>
void for_each_band(Context& context, Index rows, Index size, Body body) {
  const Index band = ceil_div(4096, std::max<Index>(size, 8));
  context.parallel_for(ceil_div(rows, band),
                       [&](Index task) { body(task * band, std::min(rows, (task + 1) * band)); });
}

template <class Body>
void for_each_row(Context& context, Index rows, Index size, Body body) {
  for_each_band(context, rows, size, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) body(row);
  });
}

}  // namespace ge
