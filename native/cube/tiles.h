// The tiles of Winograd F(4x4, 3x3), in which 6x6 inputs give 4x4 outputs.
#pragma once

#include "window.h"

namespace ge {

constexpr Index kOut = 4, kIn = 6, kPoints = kIn * kIn;

// Applies a 1-D transform down the columns, then along the rows.
template <Index From, Index To, auto Transform, class Read, class Write>
GE_INLINE void transform_2d(Read read, Write write) {
  Vec middle[To][From], from[From], to[To];
  GE_UNROLLED_FOR (Index j = 0; j < From; ++j) {
    GE_UNROLLED_FOR (Index i = 0; i < From; ++i) from[i] = read(i, j);
    Transform(from, to);
    GE_UNROLLED_FOR (Index i = 0; i < To; ++i) middle[i][j] = to[i];
  }
  GE_UNROLLED_FOR (Index i = 0; i < To; ++i) {
    Transform(middle[i], to);
    GE_UNROLLED_FOR (Index j = 0; j < To; ++j) write(i, j, to[j]);
  }
}

// Those that cover a rectangle of outputs. A point's values lie as [block][tile][kC0].
struct Tiles {
  Rect rect;
  Index down, across;
  Rect read;

  Tiles(const Window& window, const Rect& rect)
      : rect(rect),
        down(ceil_div(rect.rows.size(), kOut)),
        across(ceil_div(rect.columns.size(), kOut)),
        read(window.reads({{rect.rows.begin, rect.rows.begin + down * kOut},
                           {rect.columns.begin, rect.columns.begin + across * kOut}})) {}

  Index count() const { return down * across; }
  // A tile's first pixel in `read`.
  Index corner(Index row, Index column) const {
    return (row * read.columns.size() + column) * kOut;
  }
  Rect outputs(Index row, Index column) const {
    const Index y = rect.rows.begin + row * kOut, x = rect.columns.begin + column * kOut;
    return {{y, std::min(y + kOut, rect.rows.end)}, {x, std::min(x + kOut, rect.columns.end)}};
  }

  // From one block over `read`. The points lie `stride` apart.
  template <auto Transform>
  GE_INLINE void transform_inputs(const float* patch, float* values, Index stride) const {
    const Index row_size = read.columns.size() * kC0;
    for (Index row = 0; row < down; ++row) {
      for (Index column = 0; column < across; ++column, values += kC0) {
        for (Index lane = 0; lane < kC0; lane += kLanes) {
          const float* const source = patch + corner(row, column) * kC0 + lane;
          transform_2d<kIn, kIn, Transform>(
              [&](Index i, Index j) { return load(source + i * row_size + j * kC0); },
              [&](Index i, Index j, Vec v) { store(values + (i * kIn + j) * stride + lane, v); });
        }
      }
    }
  }

  // `finisher` takes a channel, and gives the function that ends the sums of its vector.
  template <auto Transform, class Finisher>
  GE_INLINE void write_outputs(const float* products, Index stride, Index blocks, float* sums,
                               Finisher finisher) const {
    const Index row_size = rect.columns.size() * kC0;
    for (Index block = 0; block < blocks; ++block, sums += rect.area() * kC0) {
      for (Index row = 0; row < down; ++row) {
        for (Index column = 0; column < across; ++column, products += kC0) {
          const Rect tile = outputs(row, column);
          const Index height = tile.rows.size(), width = tile.columns.size();
          for (Index lane = 0; lane < kC0; lane += kLanes) {
            float* const target = sums + rect.offset(tile.rows.begin, tile.columns.begin) + lane;
            const auto finish = finisher(block * kC0 + lane);
            transform_2d<kIn, kOut, Transform>(
                [&](Index i, Index j) { return load(products + (i * kIn + j) * stride + lane); },
                [&](Index i, Index j, Vec y) {
                  if (i < height && j < width) store(target + i * row_size + j * kC0, finish(y));
                });
          }
        }
      }
    }
  }
};

}  // namespace ge
