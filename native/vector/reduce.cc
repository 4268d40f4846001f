// Kernels that sum along axes: HostReduce and HostLayerNorm.
#include "values.h"
#include "vector/rounding.h"
#include "vector/sums.h"

namespace ge {
namespace {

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
    const Values values = values_of(input);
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

    values.with([&](auto* x) {
      for_each_row(context, outer * strips, count * std::min<Index>(inner, kLanes), [&](Index row) {
        const Index slice = row / strips, column = row % strips * kLanes;
        const auto* const source = x + slice * count * inner + column;
        Doubles totals{};
        if (inner == 1)
          totals[0] = sum_row(source, count);
        else
          sum_lanes(count, totals,
                    [&](Index i) { return load_some(source + i * inner, inner - column); });
        const Vec result = __builtin_convertvector(totals / divisor, Vec);
        with_rounding(rounding_, [&](auto round) {
          store_some(y + slice * inner + column, inner - column, round(result));
        });
      });
    });
  }

 private:
  Index first_, last_;
  bool mean_;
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
    const float *gamma = scale.floats(), *beta = shift.floats();
    const Values data = values_of(input);
    const Target output = allocate_values(context, input.shape);
    const Index size = scale.size();
    if (size == 0) return;
    for_each_row(context, input.size() / size, size, [&](Index row) {
      static thread_local Buffer buffer;
      if (data.is_half()) copy_values(data + row * size, size, buffer.reserve(size));
      const float* const x = data.is_half() ? buffer.data() : data.floats() + row * size;
      // A second pass recovers what the mean loses in fp32, when it dwarfs the spread.
      const float mean = sum_row(x, size) / size;
      const float rest = sum_row(x, size, mean, [&](Vec v) { return v - mean; }) / size;
      const double squares = sum_row(x, size, mean, [&](Vec v) { return (v - mean) * (v - mean); });
      const double variance = std::max(squares / size - double{rest} * rest, 0.0);
      const float factor = 1.0 / std::sqrt(variance + epsilon_);
      (output + row * size).with([&](auto* y) {
        with_rounding(rounding_, [&](auto round) {
          for_each_vec(size, [&](Index i, Index left) {
            const Vec normal = (load_some(x + i, left) - mean - rest) * factor;
            const Vec result = normal * load_some(gamma + i, left) + load_some(beta + i, left);
            store_some(y + i, left, round(result, y));
          });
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
GE_EXPORT_KERNEL(HostLayerNorm)
