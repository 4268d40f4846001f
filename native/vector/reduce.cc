// Kernels that sum along axes: HostReduce, HostSoftmax and HostLayerNorm. One task owns each sum,
// so its order never depends on the number of threads.
#include "upcoming.h"
#include "vector/functions.h"
#include "vector/rounding.h"

namespace ge {
namespace {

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
template <class Term>
GE_INLINE double sum_row(const float* row, Index size, float filler, Term term) {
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

GE_INLINE double sum_row(const float* row, Index size) {
  return sum_row(row, size, 0.0f, [](Vec x) { return x; });
}

// Nothing cancels, so a short row needs no doubles.
GE_INLINE float sum_of_positives(const float* row, Index size) {
  if (size > 16 * kLanes) return sum_row(row, size);
  Vec sums{};
  for_each_vec(size, [&](Index i, Index count) { sums += load_some(row + i, count); });
  return across_lanes(sums, [](Vec a, Vec b) { return a + b; })[0];
}

// A NaN if the row has one.
GE_INLINE Vec peak_of(const float* row, Index size) {
  Vec peaks = splat(-kInfinity), nans{};
  for_each_vec(size, [&](Index i, Index count) {
    const Vec some = load_some(row + i, count, -kInfinity);
    peaks = at_least(peaks, some), nans = some != some ? some : nans;
  });
  return across_lanes(peaks + nans, [](Vec a, Vec b) { return maximum(a, b); });
}

constexpr Index kMostRows = 512;  // in a band

template <class Body>
void for_each_band(Context& context, Index rows, Index size, Body body) {
  const Index band = std::min(ceil_div(4096, std::max<Index>(size, 1)), kMostRows);
  context.parallel_for(ceil_div(rows, band),
                       [&](Index task) { body(task * band, std::min(rows, (task + 1) * band)); });
}

template <class Body>
void for_each_row(Context& context, Index rows, Index size, Body body) {
  for_each_band(context, rows, size, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) body(row);
  });
}

// Reduces the adjacent axes [first, last), which stay in the shape with size 1.
class HostReduce final : public Kernel {
 public:
  explicit HostReduce(const Attributes& attributes)
      : first_(attributes.integer("first")),
        last_(attributes.integer("last")),
        mean_(attributes.integer("mean")),
        rounding_(parse_rounding(attributes.text("rounding"))) {}

  void run(Context& context) const override {
    const Tensor input = context.input(0);
    const float* const x = input.floats();
    Shape shape = input.shape;
    require(0 <= first_ && first_ < last_ && last_ <= Index(shape.size()),
            "an axis is out of range");
    const Index outer = product(shape.begin(), shape.begin() + first_);
    const Index count = product(shape.begin() + first_, shape.begin() + last_);
    const Index inner = product(shape.begin() + last_, shape.end());
    std::fill(shape.begin() + first_, shape.begin() + last_, 1);
    float* const y = context.output(shape);
    const double divisor = mean_ ? count : 1;
    const Index strips = ceil_div(inner, kLanes);

    with_rounding(rounding_, [&](auto round) {
      for_each_row(context, outer * strips, count * std::min<Index>(inner, kLanes), [&](Index row) {
        const Index slice = row / strips, column = row % strips * kLanes;
        const float* const source = x + slice * count * inner + column;
        Doubles totals{};
        if (inner == 1)
          totals[0] = sum_row(source, count);
        else
          sum_lanes(count, totals,
                    [&](Index i) { return load_some(source + i * inner, inner - column); });
        const Vec result = __builtin_convertvector(totals / divisor, Vec);
        store_some(y + slice * inner + column, inner - column, round(result));
      });
    });
  }

 private:
  Index first_, last_;
  bool mean_;
  Rounding rounding_;
};

// Over the last axis. The maximum is subtracted in the tensor's own dtype; the rest is fp32.
class HostSoftmax final : public Kernel {
 public:
  explicit HostSoftmax(const Attributes& attributes)
      : rounding_(parse_rounding(attributes.text("rounding"))) {}

  void run(Context& context) const override {
    const Tensor input = context.input(0);
    require(!input.shape.empty(), "softmax needs an axis");
    const float* const data = input.floats();
    float* const output = context.output(input.shape);
    const Index size = input.shape.back();
    if (size == 0) return;
    with_rounding(rounding_, [&](auto round) {
      // Each step goes over several rows, which do not wait for each other's sums.
      for_each_band(context, input.size() / size, size, [&](Index first, Index last) {
        for (Index row = first; row < last; ++row) {
          const float* const x = data + row * size;
          const Vec peak = peak_of(x, size);
          for_each_vec(size, [&](Index i, Index count) {
            store_some(output + row * size + i, count, round(load_some(x + i, count) - peak));
          });
        }
        float* const band = output + first * size;
        const Index band_size = (last - first) * size;
        Lines next_x{data + last * size, sizeof(Vec), 0}, next_y{band + band_size, sizeof(Vec), 0};
        for_each_vec(band_size, [&](Index i, Index count) {
          next_x.fetch_next(), next_y.fetch_next();
          store_some(band + i, count, exp(load_some(band + i, count)));
        });
        float scales[kMostRows];
        for (Index row = 0; row < last - first; ++row)
          scales[row] = 1.0f / sum_of_positives(band + row * size, size);
        for (Index row = 0; row < last - first; ++row) {
          float* const y = band + row * size;
          for_each_vec(size, [&](Index i, Index count) {
            store_some(y + i, count, round(load_some(y + i, count) * scales[row]));
          });
        }
      });
    });
  }

 private:
  Rounding rounding_;
};

// Over as many trailing axes as gamma has.
class HostLayerNorm final : public Kernel {
 public:
  explicit HostLayerNorm(const Attributes& attributes)
      : epsilon_(attributes.real("epsilon")),
        rounding_(parse_rounding(attributes.text("rounding"))) {}

  void run(Context& context) const override {
    const Tensor input = context.input(0), scale = context.input(1), shift = context.input(2);
    require(scale.shape.size() <= input.shape.size(), "gamma has more axes than the input");
    const Shape tail(input.shape.end() - scale.shape.size(), input.shape.end());
    require_shape(scale.shape, tail, "gamma");
    require_shape(shift.shape, tail, "beta");
    const float *data = input.floats(), *gamma = scale.floats(), *beta = shift.floats();
    float* const output = context.output(input.shape);
    const Index size = scale.size();
    if (size == 0) return;
    with_rounding(rounding_, [&](auto round) {
      for_each_row(context, input.size() / size, size, [&](Index row) {
        const float* const x = data + row * size;
        // A second pass recovers what the mean loses in fp32, when it dwarfs the spread.
        const float mean = sum_row(x, size) / size;
        const float rest = sum_row(x, size, mean, [&](Vec v) { return v - mean; }) / size;
        const double squares =
            sum_row(x, size, mean, [&](Vec v) { return (v - mean) * (v - mean); });
        const double variance = std::max(squares / size - double{rest} * rest, 0.0);
        const float factor = 1.0 / std::sqrt(variance + epsilon_);
        for_each_vec(size, [&](Index i, Index left) {
          const Vec normal = (load_some(x + i, left) - mean - rest) * factor;
          store_some(output + row * size + i, left,
                     round(normal * load_some(gamma + i, left) + load_some(beta + i, left)));
        });
      });
    });
  }

 private:
  float epsilon_;
  Rounding rounding_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostReduce)
GE_EXPORT_KERNEL(HostSoftmax)
GE_EXPORT_KERNEL(HostLayerNorm)
