// Reads boxes from a YOLOv8 head.
#pragma once

#include <algorithm>
#include <vector>

struct Box {
  float left, top, right, bottom, score;
  int label;

  float area() const { return std::max(right - left, 0.f) * std::max(bottom - top, 0.f); }

  float overlap(const Box& other) const {
    Box shared{std::max(left, other.left),     std::max(top, other.top), std::min(right, other.right),
               std::min(bottom, other.bottom), 0,                        0};
    return shared.area() / (area() + other.area() - shared.area());
  }
};

// The head has a column for each candidate. Its rows are the centre, the size, and each class's score.
inline std::vector<Box> boxes_in(const std::vector<float>& head, size_t columns) {
  const float least_score = 0.4f, most_overlap = 0.5f;
  std::vector<Box> candidates, kept;
  for (size_t column = 0; column < columns; column++) {
    auto at = [&](size_t row) { return head[row * columns + column]; };
    for (size_t row = 4; row < head.size() / columns; row++) {
      if (at(row) < least_score) continue;
      candidates.push_back({at(0) - at(2) / 2, at(1) - at(3) / 2, at(0) + at(2) / 2,
                            at(1) + at(3) / 2, at(row), int(row - 4)});
    }
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Box& a, const Box& b) { return a.score > b.score; });
  for (const Box& box : candidates) {
    auto hides = [&](const Box& better) {
      return better.label == box.label && better.overlap(box) > most_overlap;
    };
    if (std::none_of(kept.begin(), kept.end(), hides)) kept.push_back(box);
  }
  return kept;
}
