// Kernels that follow indices: HostGatherTree, and two for ragged batches, where sequence b is the
// rows from offsets[b] up to offsets[b + 1]. Every index is checked before it is used.
#include <algorithm>
#include <cmath>

#include "kernel.h"

namespace ge {
namespace {

constexpr Index kTaskFloats = 1 << 14;

class HostGatherTree final : public Kernel {
 public:
  explicit HostGatherTree(const Attributes&) {}

  void run(Context& context) const override {
    const Tensor ids = context.input(0), parents = context.input(1);
    require(ids.shape.size() == 3, "ids must be [steps, batch, beam]");
    require_shape(parents.shape, ids.shape, "parents");
    require(parents.type == ids.type && (ids.type == kInt32 || ids.type == kInt64),
            "ids and parents must both be int32, or both int64");
    void* const out = context.allocate(0, ids.shape, ids.type);
    ids.type == kInt32 ? trace<std::int32_t>(ids, parents, out) : trace<Index>(ids, parents, out);
  }

 private:
  template <class Int>
  static void trace(const Tensor& ids, const Tensor& parents, void* out) {
    const Index steps = ids.shape[0], beam = ids.shape[2], width = ids.shape[1] * beam;
    std::vector<Index> followed(width);
    for (Index i = 0; i < width; ++i) followed[i] = i;
    for (Index step = steps - 1; step >= 0; --step) {
      for (Index first = 0; first < width; first += beam) {
        for (Index i = first; i < first + beam; ++i) {
          const Index place = step * width + followed[i];
          static_cast<Int*>(out)[step * width + i] = static_cast<const Int*>(ids.data)[place];
          const Index parent = static_cast<const Int*>(parents.data)[place];
          if (step == 0) continue;  // nothing follows the first step's parents
          if (parent < 0 || parent >= beam)
            throw std::invalid_argument("parent " + std::to_string(parent) +
                                        " is out of range for a beam of " + std::to_string(beam));
          followed[i] = first + parent;
        }
      }
    }
  }
};

struct Ragged {
  Shape shape;
  const float* values;
  const Index* offsets;
  Index sequences, width;

  explicit Ragged(Context& context) {
    const Tensor x = context.input(0), bounds = context.input(1);
    require(!x.shape.empty(), "the values need an axis of rows");
    require(bounds.type == kInt64 && bounds.shape.size() == 1, "offsets must be an int64 vector");
    shape = x.shape, values = x.floats(), offsets = static_cast<const Index*>(bounds.data);
    sequences = bounds.size() - 1, width = product(shape.begin() + 1, shape.end());
    if (sequences < 0 || offsets[0] != 0 || offsets[sequences] != shape[0] ||
        !std::is_sorted(offsets, offsets + sequences + 1))
      throw std::invalid_argument("offsets must ascend from 0 to the number of rows, " +
                                  std::to_string(shape[0]));
  }

  // Calls body(sequence, first row, end row).
  template <class Body>
  void for_each(Context& context, Body body) const {
    const Index group = ceil_div(kTaskFloats * sequences + 1, shape[0] * width + 1);
    context.parallel_for(ceil_div(sequences, group), [&](Index task) {
      for (Index b = task * group; b < std::min(sequences, (task + 1) * group); ++b)
        body(b, offsets[b], offsets[b + 1]);
    });
  }
};

// Each row beside its neighbours, which makes a sequence convolution a matrix product.
class HostSequenceWindows final : public Kernel {
 public:
  explicit HostSequenceWindows(const Attributes& attributes)
      : size_(attributes.integer("size")), start_(attributes.integer("start")) {
    require(size_ > 0 && size_ < (1 << 24) && start_ > INT32_MIN && start_ < INT32_MAX,
            "the window is out of range");
  }

  void run(Context& context) const override {
    const Ragged x(context);
    float* const y = context.output({x.shape[0], size_ * x.width});
    x.for_each(context, [&](Index, Index first, Index end) {
      float* target = y + first * size_ * x.width;
      for (Index row = first; row < end; ++row)
        for (Index seen = row + start_; seen < row + start_ + size_; ++seen)
          target = seen >= first && seen < end
                       ? std::copy_n(x.values + seen * x.width, x.width, target)
                       : std::fill_n(target, x.width, 0.0f);
    });
  }

 private:
  Index size_, start_;
};

// The caller rounds the result.
class HostSequencePool final : public Kernel {
 public:
  explicit HostSequencePool(const Attributes& attributes)
      : kind_(attributes.text("kind")), pad_value_(attributes.real("pad_value")) {
    require(kind_ == "sum" || kind_ == "average" || kind_ == "sqrt" || kind_ == "max" ||
                kind_ == "first" || kind_ == "last",
            "unknown kind of pool");
  }

  void run(Context& context) const override {
    const Ragged x(context);
    Shape shape = x.shape;
    shape[0] = x.sequences;
    float* const y = context.output(shape);
    const bool is_first = kind_ == "first", is_last = kind_ == "last", is_max = kind_ == "max";
    const double power = kind_ == "average" ? 1 : kind_ == "sqrt" ? 0.5 : 0;
    x.for_each(context, [&](Index sequence, Index first, Index end) {
      float* const target = y + sequence * x.width;
      if (first == end) return void(std::fill_n(target, x.width, pad_value_));
      std::copy_n(x.values + (is_last ? end - 1 : first) * x.width, x.width, target);
      if (is_first || is_last) return;
      static thread_local std::vector<double> sums;
      sums.assign(x.width, 0);
      for (const float* row = x.values + first * x.width; row < x.values + end * x.width;
           row += x.width) {
        if (is_max)
          for (Index i = 0; i < x.width; ++i)
            target[i] = row[i] > target[i] || row[i] != row[i] ? row[i] : target[i];
        else
          for (Index i = 0; i < x.width; ++i) sums[i] += row[i];
      }
      const double divisor = std::pow(end - first, power);
      for (Index i = 0; i < x.width && !is_max; ++i) target[i] = sums[i] / divisor;
    });
  }

 private:
  std::string kind_;
  float pad_value_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostGatherTree)
GE_EXPORT_KERNEL(HostSequenceWindows)
GE_EXPORT_KERNEL(HostSequencePool)
