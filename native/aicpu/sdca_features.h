// The two kinds of feature group of SdcaOptimizerV2, each with its weights and their deltas.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernel.h"
#include "simd.h"

namespace ge {

// SplitMix64's finaliser.
inline std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

template <class Number>
GE_INLINE Number shrink(Number v, double threshold) {
  const Number high = Number{} + threshold, low = -high;
  const Number raised = v < low ? low : v;
  return v - (raised > high ? high : raised);
}

struct Products {
  double current = 0;  // with the deltas so far
  double given = 0;    // with the input weights
  double norm = 0;     // the example's own, squared
};

class SparseGroup {
 public:
  // Without `values`, each entry is 1.
  SparseGroup(Index examples, const Tensor& owners, const Tensor& features, const Tensor* values,
              const Tensor& ids, const Tensor& weights)
      : values_(values ? values->floats() : nullptr) {
    require_shape(features.shape, owners.shape, "sparse_feature_indices");
    if (values) require_shape(values->shape, owners.shape, "sparse_feature_values");
    require_shape(weights.shape, ids.shape, "sparse_weights");
    require(ids.size() < INT32_MAX && examples < INT32_MAX, "there are too many ids or examples");
    cells_.reserve(ids.size());
    for (Index k = 0, count = ids.size(); k < count; ++k)
      cells_.push_back({0, weights.floats()[k], -1});
    find_starts(examples, owners.indices(), owners.size());
    find_cells(features.indices(), features.size(), ids.indices());
    refuse_repeats(features.indices());
  }

  void multiply(Index example, double partitions, double threshold, Products& sums) const {
    Products own;
    for (Index e = starts_[example]; e < starts_[example + 1]; ++e) {
      const Cell& cell = cells_[places_[e]];
      const double x = value(e), weight = cell.weight;
      own.current += x * shrink(weight + partitions * cell.delta, threshold);
      own.given += x * shrink(weight, threshold);
      own.norm += x * x;
    }
    sums.current += own.current, sums.given += own.given, sums.norm += own.norm;
  }

  void add(Index example, double scale) {
    for (Index e = starts_[example]; e < starts_[example + 1]; ++e)
      cells_[places_[e]].delta += value(e) * scale;
  }

  // A visit follows three pointers to random places, so each is fetched a few visits ahead.
  void prefetch(Index soon, Index later, Index latest) const {
    __builtin_prefetch(&starts_[latest]);
    for (Index e = starts_[later]; e < starts_[later + 1]; e += 16) {
      __builtin_prefetch(&places_[e]);
      if (values_) __builtin_prefetch(values_ + e);
    }
    for (Index e = starts_[soon]; e < starts_[soon + 1]; ++e)
      __builtin_prefetch(&cells_[places_[e]]);
  }

  Index width() const { return cells_.size(); }
  void write_deltas(float* target) const {
    for (const Cell& cell : cells_) *target++ = cell.delta;
  }

 private:
  static constexpr Index kAhead = 24;

  struct Cell {
    double delta;
    float weight;
    std::int32_t last_example;
  };

  double value(Index entry) const { return values_ ? values_[entry] : 1; }

  void find_starts(Index examples, const Index* owners, Index count) {
    starts_.assign(examples + 1, count);
    for (Index e = 0, next = 0; e < count; ++e) {
      if (owners[e] < std::max<Index>(next - 1, 0) || owners[e] >= examples)
        throw std::invalid_argument("sparse_example_indices must ascend, from 0 to below " +
                                    std::to_string(examples));
      while (next <= owners[e]) starts_[next++] = e;
    }
  }

  void find_cells(const Index* features, Index count, const Index* ids) {
    const auto missing = [](Index id) {
      return std::invalid_argument("feature " + std::to_string(id) + " is not in sparse_indices");
    };
    places_.resize(count);
    Index in_place = 0;
    while (in_place < width() && ids[in_place] == in_place) ++in_place;
    if (in_place == width()) {  // the ids are the positions
      for (Index e = 0; e < count; ++e) {
        if (features[e] < 0 || features[e] >= in_place) throw missing(features[e]);
        places_[e] = features[e];
      }
      return;
    }
    struct Slot {
      Index id, place = -1;
    };
    std::uint64_t mask = 1;
    while (Index(mask) < 2 * width()) mask = 2 * mask + 1;
    std::vector<Slot> slots(mask + 1);
    const auto slot_of = [&](const Index* keys, Index i, Index size) -> Slot& {
      __builtin_prefetch(&slots[scramble(keys[std::min(i + kAhead, size - 1)]) & mask]);
      std::uint64_t at = scramble(keys[i]) & mask;
      while (slots[at].place >= 0 && slots[at].id != keys[i]) at = (at + 1) & mask;
      return slots[at];
    };
    for (Index k = 0; k < width(); ++k) {
      Slot& slot = slot_of(ids, k, width());
      if (slot.place >= 0)
        throw std::invalid_argument("sparse_indices has " + std::to_string(ids[k]) + " twice");
      slot = {ids[k], k};
    }
    for (Index e = 0; e < count; ++e)
      if ((places_[e] = slot_of(features, e, count).place) < 0) throw missing(features[e]);
  }

  void refuse_repeats(const Index* features) {
    const Index last = Index(places_.size()) - 1;
    for (Index example = 0; example + 1 < Index(starts_.size()); ++example) {
      const Index* const first = features + starts_[example];
      const Index* const end = features + starts_[example + 1];
      if (std::adjacent_find(first, end, std::greater_equal<>()) == end) continue;  // they ascend
      for (Index e = starts_[example]; e < starts_[example + 1]; ++e) {
        __builtin_prefetch(&cells_[places_[std::min(e + kAhead, last)]]);
        if (std::exchange(cells_[places_[e]].last_example, example) == example)
          throw std::invalid_argument("example " + std::to_string(example) + " has feature " +
                                      std::to_string(features[e]) + " twice");
      }
    }
  }

  const float* values_;
  std::vector<Cell> cells_;
  std::vector<Index> starts_;         // each example's first entry
  std::vector<std::int32_t> places_;  // each entry's cell
};

class DenseGroup {
 public:
  DenseGroup(Index examples, const Tensor& features, const Tensor& weights)
      : features_(features.floats()),
        weights_(weights.floats(), weights.floats() + weights.size()),
        deltas_(weights.size()) {
    require_shape(features.shape, {examples, weights.size()}, "dense_features");
  }

  void multiply(Index example, double partitions, double threshold, Products& sums) const {
    const float* const row = features_ + example * width();
    Doubles current{}, given{}, norm{};
    Index k = 0;
    for (; k + kWide <= width(); k += kWide) {
      const Doubles x = __builtin_convertvector(read<Floats>(row + k), Doubles);
      const Doubles weight = read<Doubles>(&weights_[k]);
      current += x * shrink(weight + partitions * read<Doubles>(&deltas_[k]), threshold);
      given += x * shrink(weight, threshold);
      norm += x * x;
    }
    for (int lane = 0; lane < kWide; ++lane)
      sums.current += current[lane], sums.given += given[lane], sums.norm += norm[lane];
    for (; k < width(); ++k) {
      const double x = row[k];
      sums.current += x * shrink(weights_[k] + partitions * deltas_[k], threshold);
      sums.given += x * shrink(weights_[k], threshold);
      sums.norm += x * x;
    }
  }

  void add(Index example, double scale) {
    const float* const row = features_ + example * width();
    for (Index k = 0, count = width(); k < count; ++k) deltas_[k] += row[k] * scale;
  }

  void prefetch(Index soon, Index, Index) const {
    for (Index k = 0; k < std::min<Index>(width(), 256); k += 16)
      __builtin_prefetch(features_ + soon * width() + k);
  }

  Index width() const { return weights_.size(); }
  void write_deltas(float* target) const { std::copy(deltas_.begin(), deltas_.end(), target); }

 private:
  static constexpr int kWide = kLanes / 2;
  using Doubles = double __attribute__((vector_size(kWide * 8)));
  using Floats = float __attribute__((vector_size(kWide * 4)));

  template <class Vector>
  static GE_INLINE Vector read(const void* source) {
    Vector x;
    std::memcpy(&x, source, sizeof x);
    return x;
  }

  const float* features_;
  std::vector<double> weights_, deltas_;
};

}  // namespace ge
