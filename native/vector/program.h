// A chain of element-wise ops, run on cache-sized tiles with each op rounding its own result.
// An op alone, a fused chain and a cube kernel's epilogue all run here, so fusion changes no bits.
#pragma once

#include "vector/rounding.h"

namespace ge {

// Either a run of values, or kC0 values that repeat (a scalar, or one block's channels).
struct Operand {
  const float* data;
  bool repeats;
};

class Program {
 public:
  static constexpr Index kTile = 1024;
  static constexpr int kMaxInputs = 64;

  // One instruction a line: opcode, rounding, operands. An operand is `iN` (input N), `rN` (the
  // result of line N) or `cN` (the float whose bits are N). The last line gives the output.
  explicit Program(const std::string& text);

  int input_count() const { return input_count_; }

  // `count` is a multiple of kLanes. The output may be one of the inputs.
  void run(const Operand* inputs, Index count, float* output) const;

  using Loop = void(const Operand*, Rounding, Index, float*);

 private:
  struct Source {
    char kind;
    int index;
  };
  struct Instruction {
    std::string opcode;
    Loop* loop;  // null once the next line has taken this one in
    Rounding rounding;
    std::vector<Source> sources;
    int slot;
  };

  Source parse_source(const std::string& word);
  Source constant(float value);
  std::vector<std::size_t> last_uses() const;
  void merge_clamps();
  void assign_slots();

  std::vector<Instruction> instructions_;
  std::vector<float> constants_;
  int input_count_ = 0;
  int slot_count_ = 0;
};

}  // namespace ge
