// How a convolution kernel's outputs are dealt out to its tasks.
#pragma once

#include "cube/convolution.h"

namespace ge {

// Cuts an axis into nearly equal parts of about `size`, each a multiple of `unit`.
struct Cut {
  Index total, size, parts;
  Cut(Index total, Index wanted, Index unit) : total(total) {
    const Index units = ceil_div(total, unit);
    size = ceil_div(units, ceil_div(units, std::max<Index>(wanted / unit, 1))) * unit;
    parts = ceil_div(total, size);
  }
  Span part(Index index) const { return Span{index * size, (index + 1) * size}.within(total); }
};

// A kernel's outputs, cut into rectangles that suit its algorithm, and its channel blocks into
// panels. `last` is the pool's window.
class Regions {
 public:
  Regions(const Window& last, const Algorithm& algorithm, Index samples, Index blocks)
      : last_(last),
        unit_(algorithm.alignment()),
        columns_(cut(last.columns, widest(algorithm))),
        rows_(cut(last.rows, std::max(least_rows(), algorithm.preferred_area() /
                                                        (columns_.size * last.columns.stride)))),
        panels_(blocks, algorithm.task_blocks(), algorithm.least_blocks()) {
    // Threads share a few tasks badly. Narrower panels cost nothing, and lower rectangles little.
    if (const Index each = samples * count(); each * panels_.parts < kEnoughTasks)
      panels_ = {blocks, each * blocks / kEnoughTasks, algorithm.least_blocks()};
    const Index tasks = samples * count() * panels_.parts;
    if (tasks < kEnoughTasks / 2 && (tasks % 2 || blocks % panels_.size) && rows_.parts % 2 &&
        last.output().area() / (count() + columns_.parts) >= kLeastArea * unit_)
      rows_ = cut(last.rows, std::max(least_rows(), ceil_div(last.rows.input, rows_.parts + 1)));
  }

  const Cut& panels() const { return panels_; }
  Index count() const { return rows_.parts * columns_.parts; }
  Rect outputs(Index index) const {
    return {rows_.part(index / columns_.parts), columns_.part(index % columns_.parts)};
  }
  // The convolution's sums that those outputs need.
  Rect sums(Index index) const {
    const Rect read = last_.reads(outputs(index));
    return {aligned(read.rows, last_.rows.input), aligned(read.columns, last_.columns.input)};
  }

 private:
  static constexpr Index kEnoughTasks = 16, kLeastArea = 48;

  // Overlapping pool windows make neighbouring tasks compute the same rows, so make tasks tall.
  Index least_rows() const {
    const Index overlap = last_.rows.extent() - last_.rows.stride;
    return std::max({unit_, last_.rows.stride, 8 * overlap * unit_});
  }
  Index widest(const Algorithm& algorithm) const {
    const Index columns = std::max<Index>(algorithm.preferred_area() / least_rows(), 64);
    return std::min(columns, algorithm.most_columns());
  }
  Cut cut(const WindowAxis& axis, Index sums) const {
    return {axis.output, sums / axis.stride, ceil_div(unit_, axis.stride)};
  }
  Span aligned(Span span, Index limit) const {
    span = span.within(limit);
    return Span{span.begin / unit_ * unit_, ceil_div(span.end, unit_) * unit_}.within(limit);
  }

  const Window& last_;
  Index unit_;
  Cut columns_, rows_, panels_;
};

}  // namespace ge
