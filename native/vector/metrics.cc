// HostMetrics: the sums from which `compare` gets a tensor's distance from its reference.
//
// It gives a row for each block of elements, so that the caller can add them up in float64. The
// columns are those of ge_emu/analysis/verdict/sums.py.
#include "vector/functions.h"

namespace ge {
namespace {

constexpr Index kBlock = 1 << 15, kRun = 512;  // a run is summed in float32

// For positive, normal x. With m between 0.71 and 1.42, log(m) = 2 atanh((m - 1) / (m + 1)).
GE_INLINE Vec log(Vec x) {
  const Ints power = (bits(x) - 0x3f3504f3) >> 23;
  const Vec m = from_bits(bits(x) - power * (1 << 23)), s = (m - 1.0f) / (m + 1.0f);
  return __builtin_convertvector(power, Vec) * 0.693147181f +
         s * polynomial(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.0f);
}

GE_INLINE float largest_lane(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return at_least(a, b); })[0];
}

// Calls add(x, y, is_real, sums) for each vector of a block, and writes the sums' totals.
template <int kSums, class Add>
GE_INLINE void sum_block(const float* x, const float* y, Index size, float* totals, Add add) {
  double wide[kSums] = {};
  for (Index run = 0; run < size; run += kRun) {
    Vec sums[kSums] = {};
    for_each_vec(std::min(kRun, size - run), [&](Index start, Index count) {
      const Index at = run + start;  // the spare lanes repeat an element, which changes no extreme
      add(load_some(x + at, count, x[at]), load_some(y + at, count, y[at]),
          lane_numbers() < static_cast<int>(count), sums);
    });
    for (int i = 0; i < kSums; ++i)
      wide[i] += across_lanes(sums[i], [](Vec a, Vec b) { return a + b; })[0];
  }
  std::copy_n(wide, kSums, totals);
}

// The squares of x, y and their gap, and then the least and the most of x and of y.
void sum_squares(const float* x, const float* y, Index size, float* row) {
  Vec extremes[4] = {splat(-x[0]), splat(x[0]), splat(-y[0]), splat(y[0])};
  sum_block<3>(x, y, size, row, [&](Vec a, Vec b, Ints is_real, Vec* sums) {
    const Vec candidates[4] = {-a, a, -b, b};
    GE_UNROLLED_FOR (int i = 0; i < 4; ++i) extremes[i] = at_least(extremes[i], candidates[i]);
    a = is_real ? a : Vec{}, b = is_real ? b : Vec{};
    sums[0] += a * a, sums[1] += b * b, sums[2] += (a - b) * (a - b);
  });
  for (int i = 0; i < 4; ++i) row[3 + i] = largest_lane(extremes[i]) * (i % 2 ? 1 : -1);
}

// `scales` has an offset and a factor for x, and for y, which make msit's distributions of them.
void sum_errors(const float* x, const float* y, Index size, const float* scales, float* row) {
  Vec widest{}, most_relative{};
  sum_block<8>(x, y, size, row, [&](Vec a, Vec b, Ints is_real, Vec* sums) {
    const Vec gap = abs(a - b), relative = abs(b) > 0x1p-52f ? gap / abs(b) : Vec{};
    const Vec p = at_least((a - scales[0]) * scales[1], splat(0x1p-23f));
    const Vec q = at_least((b - scales[2]) * scales[3], splat(0x1p-23f));
    const Vec terms[8] = {a, b, gap, relative, abs(b) >= 0x1p-14f ? relative : Vec{},
                          p, q, p * log(p / q)};
    GE_UNROLLED_FOR (int i = 0; i < 8; ++i) sums[i] += is_real ? terms[i] : Vec{};
    widest = at_least(widest, gap), most_relative = at_least(most_relative, relative);
  });
  row[8] = largest_lane(widest), row[9] = largest_lane(most_relative);
}

// With no scales it gives the squares, and with them the errors.
class HostMetrics final : public Kernel {
 public:
  explicit HostMetrics(const Attributes&) {}

  void run(Context& context) const override {
    const Tensor got = context.input(0), want = context.input(1), scales = context.input(2);
    require_shape(want.shape, got.shape, "the reference");
    require(scales.size() == 0 || scales.size() == 4, "expected 4 scales, or none");
    const float *const x = got.floats(), *const y = want.floats(), *const given = scales.floats();
    const Index size = got.size(), blocks = ceil_div(size, kBlock), width = scales.size() ? 10 : 7;
    float* const rows = context.output({blocks, width});
    context.parallel_for(blocks, [&](Index block) {
      const Index start = block * kBlock, count = std::min(kBlock, size - start);
      if (scales.size())
        sum_errors(x + start, y + start, count, given, rows + block * width);
      else
        sum_squares(x + start, y + start, count, rows + block * width);
    });
  }
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostMetrics)
