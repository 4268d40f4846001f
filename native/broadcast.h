// Numpy's broadcasting rule.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace ge {

inline Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  Shape result = a;
  for (std::size_t i = 0; i < b.size(); ++i) {
    Index& size = result[a.size() - b.size() + i];
    if (size != b[i] && size != 1 && b[i] != 1)
      throw std::invalid_argument("shapes " + to_string(a) + " and " + to_string(b) +
                                  " do not broadcast");
    if (size == 1) size = b[i];
  }
  return result;
}

// Maps a flat index of the broadcast shape to a flat index of one operand.
class BroadcastMap {
 public:
  struct Axis {
    Index size, stride;
  };

  BroadcastMap(const Shape& operand, const Shape& result) {
    Index stride = 1;
    for (std::size_t i = 1; i <= result.size(); ++i) {
      const Index size = result[result.size() - i];
      if (size == 1) continue;
      const bool stretched = i > operand.size() || operand[operand.size() - i] == 1;
      if (!axes_.empty() && (axes_.back().stride == 0) == stretched)
        axes_.back().size *= size;
      else
        axes_.push_back({size, stretched ? 0 : stride});
      if (!stretched) stride *= size;
    }
    if (axes_.empty()) axes_.push_back({1, 0});
  }

  // Innermost first, with neighbours merged where they can be.
  const std::vector<Axis>& axes() const { return axes_; }

  Index operator()(Index flat) const {
    Index offset = 0;
    for (const Axis& axis : axes_) {
      offset += flat % axis.size * axis.stride;
      flat /= axis.size;
    }
    return offset;
  }

 private:
  std::vector<Axis> axes_;
};

}  // namespace ge
