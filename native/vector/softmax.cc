// HostSoftmax, over the last axis.
#include "vector/softmax.h"

#include "vector/functions.h"
#include "vector/program.h"
#include "vector/sums.h"

namespace ge {
namespace {

constexpr Index kGroup = 8;  // rows, which do not wait for each other's sums
// A lesser power is lost in the sum and is 0 in fp16 too, but could be subnormal, which is slow.
constexpr float kLeast = -60.0f;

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
  for (; size >= 4 * kLanes; size -= 4 * kLanes, row += 4 * kLanes) {
    const Vec a = load(row), b = load(row + kLanes);
    const Vec c = load(row + 2 * kLanes), d = load(row + 3 * kLanes);
    peaks = at_least(peaks, at_least(at_least(a, b), at_least(c, d)));
    nans = either_is_nan(a, b) | either_is_nan(c, d) ? splat(NAN) : nans;
  }
  for_each_vec(size, [&](Index i, Index count) {
    const Vec some = load_some(row + i, count, -kInfinity);
    peaks = at_least(peaks, some), nans = some != some ? some : nans;
  });
  return across_lanes(peaks + nans, [](Vec a, Vec b) { return maximum(a, b); });
}

// e^x for each fp16 x up to 0.
const float* powers() {
  static const std::vector<float> table = [] {
    std::vector<float> values(kHalfPatterns);
    for (Index first = 0; first < kHalfPatterns; first += kLanes) {
      Half patterns[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) patterns[lane] = static_cast<Half>(first + lane);
      store(&values[first], short_exp(at_most(at_least(load(patterns), splat(kLeast)), Vec{})));
    }
    return values;
  }();
  return table.data();
}

template <class Function>
GE_INLINE void map_row(const float* x, Index size, float* y, Function function) {
  for_each_vec(size, [&](Index i, Index some) {
    store_some(y + i, some, function(load_some(x + i, some)));
  });
}

// e to the power of each difference from a finite peak, rounded to fp16.
GE_INLINE void powers_of_halves(const float* x, Vec peak, Index size, float* y) {
  if (!kPrefersTables) {
    const auto power = [&](Vec x) {
      return short_exp(at_least(round_to_half(x - peak), splat(kLeast)));
    };
    for (; size >= 4 * kLanes; size -= 4 * kLanes, x += 4 * kLanes, y += 4 * kLanes) {
      Vec some[4];
      GE_UNROLLED_FOR (int v = 0; v < 4; ++v) some[v] = power(load(x + v * kLanes));
      GE_UNROLLED_FOR (int v = 0; v < 4; ++v) store(y + v * kLanes, some[v]);
    }
    return map_row(x, size, y, power);
  }
  const float* const table = powers();
  alignas(64) Half places[Program::kTile];
  for (Index start = 0; start < size; start += Program::kTile) {
    const Index count = std::min(Program::kTile, size - start);
    for_each_vec(count, [&](Index i, Index some) {
      store(places + i, load_some(x + start + i, some) - peak);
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
    const Values x = values_of(input);
    float* const y = context.output(input.shape);
    const Index size = input.shape.back();
    if (size == 0) return;
    for_each_band(context, input.size() / size, size, [&](Index first, Index last) {
      float* const own = y + first * size;
      if (x.is_half()) copy_values(x + first * size, (last - first) * size, own);
      softmax(rounding_, x.is_half() ? own : x.floats() + first * size, last - first, size, size,
              own);
    });
  }

 private:
  Rounding rounding_;
};

}  // namespace

void softmax(Rounding rounding, const float* x, Index rows, Index size, Index stride, float* y) {
  const Index group = std::clamp<Index>(4 * Program::kTile / size, 1, kGroup);
  for (; rows > 0; rows -= group, x += group * stride, y += group * stride) {
    const Index count = std::min(rows, group);
    Vec peaks[kGroup];
    float scales[kGroup];
    for (Index row = 0; row < count; ++row) peaks[row] = peak_of(x + row * stride, size);
    const auto is_plain = [&](Index row) {
      return gives_halves(rounding) && std::isfinite(peaks[row][0]);
    };
    for (Index row = 0; row < count; ++row) {
      const float* const from = x + row * stride;
      float* const to = y + row * stride;
      if (is_plain(row)) {
        powers_of_halves(from, peaks[row], size, to);
        continue;
      }
      with_rounding(rounding, [&](auto round) {
        map_row(from, size, to, [&](Vec x) { return round(x - peaks[row]); });
      });
      // In a loop of its own, a row's exponentials overlap better.
      map_row(to, size, to, [](Vec x) { return exp(x); });
    }
    for (Index row = 0; row < count; ++row)
      scales[row] = 1.0f / sum_of_positives(y + row * stride, size);
    for (Index row = 0; row < count; ++row) {
      float* const own = y + row * stride;
      with_rounding(is_plain(row) ? Rounding::kHalf : rounding, [&](auto round) {
        map_row(own, size, own, [&, scale = scales[row]](Vec x) { return round(x * scale); });
      });
    }
  }
}

}  // namespace ge

GE_EXPORT_KERNEL(HostSoftmax)
