// The product of int8 data and constant int8 weights. Its sums are exact in int32, so every
// instruction set gives the same bits, however it packs the terms.
#pragma once

#include "cube/gemm.h"
#include "window.h"

namespace ge {

// Packed data. A row has one run of kC0 terms for each block of channels and each tap.
struct IntegerRows {
  Buffer values;
  std::vector<Index> starts;  // of each row, in runs
  std::vector<Index> steps;   // from a row's start to its runs: by block, then by tap
  // What the product has derived from the rows, and from which of their blocks.
  std::vector<std::uint32_t> corrections;
  Span corrected{0, 0};

  // Makes room for this many runs, and forgets the old rows.
  void reset(Index runs);
  // Whole numbers from -128 to 127, of which each run has `lanes`. They lie `stride` floats apart.
  void pack(Index run, Index count, const float* source, Index stride, Index lanes);
  void fill(Index run, Index count, int value);
};

struct IntegerShape {
  Index taps, channels, filters, groups;
};

class IntegerWeights {
 public:
  // The product is the sum of (x - offset) * weight, plus the bias.
  IntegerWeights(const PackedWeights& weights, const IntegerShape& shape, const std::int32_t* bias,
                 int offset);

  // Below this share of terms that are not zero, skipping the others in fp32 is faster.
  static float break_even_density();

  // sums[block][row][kC0], as floats, or if `is_raw` as int32. `blocks` starts a task.
  void multiply(IntegerRows& rows, Span blocks, bool is_raw, float* sums, Upcoming* upcoming) const;

 private:
  struct Strip {
    Span blocks;  // of the data, which these filters read
    Index start;  // in words
  };

  Index taps_;
  std::vector<Strip> strips_;
  Buffer words_;
  std::vector<std::uint32_t> initial_;
};

// Whether no sum, nor any part of one, can pass 2^24. fp32 kernels are then exact too.
bool fits_float(const PackedWeights& weights, const IntegerShape& shape, const std::int32_t* bias,
                int offset);

}  // namespace ge
