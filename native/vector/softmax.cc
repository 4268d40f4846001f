// HostSoftmax, over the last axis.
#include "vector/softmax.h"

#include "vector/functions.h"
#include "vector/program.h"
#include "vector/sums.h"

namespace ge {
namespace {

constexpr Index kGroup = 8;  // rows, which do not wait for each other's sums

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

// e^x for each fp16 x.
const float* powers() {
  static const std::vector<float> table = [] {
    std::vector<float> values(kHalfPatterns);
    for (Index first = 0; first < kHalfPatterns; first += kLanes) {
      Half patterns[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) patterns[lane] = static_cast<Half>(first + lane);
      store(&values[first], exp(load(patterns)));
    }
    return values;
  }();
  return table.data();
}

template <class Round>
GE_INLINE void look_up_powers(Round round, const float* x, Vec peak, Index size, float* y) {
  const float* const table = powers();
  alignas(64) Half places[Program::kTile];
  for (Index start = 0; start < size; start += Program::kTile) {
    const Index count = std::min(Program::kTile, size - start);
    for_each_vec(count, [&](Index i, Index some) {
      store(places + i, round(load_some(x + start + i, some) - peak, places));
    });
    _Pragma("GCC unroll 8") for (Index i = 0; i < count; ++i) {
      std::uint32_t word;
      std::memcpy(&word, table + places[i], sizeof word);
      asm("" : "+r"(word));  // or the compiler would build vectors lane by lane
      std::memcpy(y + start + i, &word, sizeof word);
    }
  }
}

class HostSoftmax final : public Kernel {
 public:
  explicit HostSoftmax(const Attributes& attributes)
      : rounding_(parse_rounding(attributes.text("rounding"))) {}

  void run(Context& context) const override {
    const Tensor input = context.input(0);
    require(!input.shape.empty(), "softmax needs an axis");
    const float* const x = input.floats();
    float* const y = context.output(input.shape);
    const Index size = input.shape.back();
    if (size == 0) return;
    for_each_band(context, input.size() / size, size, [&](Index first, Index last) {
      softmax(rounding_, x + first * size, last - first, size, size, y + first * size);
    });
  }

 private:
  Rounding rounding_;
};

}  // namespace

void softmax(Rounding rounding, const float* x, Index rows, Index size, Index stride, float* y) {
  with_rounding(rounding, [&](auto round) {
    for (; rows > 0; rows -= kGroup) {
      const Index count = std::min(rows, kGroup);
      Vec peaks[kGroup];
      float scales[kGroup];
      for (Index row = 0; row < count; ++row) peaks[row] = peak_of(x + row * stride, size);
      for (Index row = 0; row < count; ++row) {
        const float* const from = x + row * stride;
        if (kPrefersTables && gives_halves(rounding))
          look_up_powers(round, from, peaks[row], size, y + row * stride);
        else
          for_each_vec(size, [&](Index i, Index some) {
            store_some(y + row * stride + i, some, round(load_some(from + i, some) - peaks[row]));
          });
      }
      // In a loop of its own, a row's exponentials overlap better.
      for (Index row = 0; row < count && !(kPrefersTables && gives_halves(rounding)); ++row)
        for_each_vec(size, [&](Index i, Index some) {
          store_some(y + row * stride + i, some, exp(load_some(y + row * stride + i, some)));
        });
      for (Index row = 0; row < count; ++row)
        scales[row] = 1.0f / sum_of_positives(y + row * stride, size);
      for (Index row = 0; row < count; ++row)
        for_each_vec(size, [&](Index i, Index some) {
          float* const place = y + row * stride + i;
          store_some(place, some, round(load_some(place, some) * scales[row]));
        });
      x += count * stride, y += count * stride;
    }
  });
}

}  // namespace ge

GE_EXPORT_KERNEL(HostSoftmax)
