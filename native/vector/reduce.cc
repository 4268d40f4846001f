// Kernels that sum along axes: HostReduce, HostSoftmax and HostLayerNorm. One task owns each sum,
// so its order never depends on the number of threads.
#include "vector/functions.h"
#include "vector/rounding.h"

namespace ge {
namespace {

GE_INLINE Vec load_some(const float* source, Index count, float filler = 0.0f) {
  if (count >= kLanes) return load(source);
  Vec x = splat(filler);
  for (Index lane = 0; lane < count; ++lane) x[lane] = source[lane];
  return x;
}

GE_INLINE void store_some(float* target, Index count, Vec x) {
  if (count >= kLanes) return store(target, x);
  for (Index lane = 0; lane < count; ++lane) target[lane] = x[lane];
}

// Sums term(0) .. term(count - 1) lane by lane. Short fp32 runs go into doubles, so that the
// error does not grow with the count.
template <class Term>
GE_INLINE void sum_lanes(Index count, double (&totals)[kLanes], Term term) {
  for (Index start = 0; start < count; start += 32) {
    Vec partial{};
    for (Index i = start; i < std::min(count, start + 32); ++i) partial += term(i);
    for (int lane = 0; lane < kLanes; ++lane) totals[lane] += partial[lane];
  }
}

// The sum of term(x) over a row, where term(filler) is zero.
template <class Term>
GE_INLINE double sum_row(const float* row, Index size, float filler, Term term) {
  double totals[kLanes] = {}, total = 0;
  sum_lanes(ceil_div(size, kLanes), totals,
            [&](Index i) { return term(load_some(row + i * kLanes, size - i * kLanes, filler)); });
  for (double lane : totals) total += lane;
  return total;
}

GE_INLINE double sum_row(const float* row, Index size) {
  return sum_row(row, size, 0.0f, [](Vec x) { return x; });
}

template <class Body>
void for_each_row(Context& context, Index rows, Index size, Body body) {
  const Index group = ceil_div(8192, std::max<Index>(size, 1));
  context.parallel_for(ceil_div(rows, group), [&](Index task) {
    for (Index row = task * group; row < std::min(rows, (task + 1) * group); ++row) body(row);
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
        double totals[kLanes] = {};
        if (inner == 1)
          totals[0] = sum_row(source, count);
        else
          sum_lanes(count, totals,
                    [&](Index i) { return load_some(source + i * inner, inner - column); });
        Vec result{};
        for (int lane = 0; lane < kLanes; ++lane) result[lane] = totals[lane] / divisor;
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
      for_each_row(context, input.size() / size, size, [&](Index row) {
        const float* const x = data + row * size;
        float* const y = output + row * size;
        Vec peaks = splat(-kInfinity);
        for (Index i = 0; i < size; i += kLanes)
          peaks = maximum(peaks, load_some(x + i, size - i, -kInfinity));
        Vec peak = peaks;
        for (int lane = 0; lane < kLanes; ++lane) peak = maximum(peak, splat(peaks[lane]));
        for (Index i = 0; i < size; i += kLanes)
          store_some(y + i, size - i, exp(round(load_some(x + i, size - i) - peak)));
        const float scale = 1.0 / sum_row(y, size);
        for (Index i = 0; i < size; i += kLanes)
          store_some(y + i, size - i, round(load_some(y + i, size - i) * scale));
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
        for (Index i = 0; i < size; i += kLanes) {
          const Index left = size - i;
          const Vec normal = (load_some(x + i, left) - mean - rest) * factor;
          store_some(output + row * size + i, left,
                     round(normal * load_some(gamma + i, left) + load_some(beta + i, left)));
        }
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
