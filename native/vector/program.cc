#include "vector/program.h"

#include <map>
#include <utility>

#include "vector/functions.h"

namespace ge {
namespace {

// With `Clamps`, two more operands follow the function's: the bounds of its rounded result.
template <auto Function, bool Clamps, std::size_t... I>
GE_INLINE void apply(const Operand* operands, Rounding rounding, Index count, float* output,
                     std::index_sequence<I...>) {
  const float* const data[] = {operands[I].data...};
  const Index mask[] = {(operands[I].repeats ? kC0 - 1 : ~Index{0})...};
  const Vec low = Clamps ? load(operands[sizeof...(I)].data) : Vec{};
  const Vec high = Clamps ? load(operands[sizeof...(I) + 1].data) : Vec{};
  with_rounding(rounding, [&](auto round) {
    const auto at = [&](Index i) {
      const Vec result = round(Function(load(data[I] + (i & mask[I]))...));
      return Clamps ? at_most(at_least(result, low), high) : result;
    };
    Index i = 0;
    // Four at a time, so that one's wait for a result is filled with the others' work.
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
      Vec results[4];
      GE_UNROLLED_FOR (int v = 0; v < 4; ++v) results[v] = at(i + v * kLanes);
      GE_UNROLLED_FOR (int v = 0; v < 4; ++v) store(output + i + v * kLanes, results[v]);
    }
    for (; i < count; i += kLanes) store(output + i, at(i));
  });
}

template <auto Function, std::size_t Arity, bool Clamps>
void loop(const Operand* operands, Rounding rounding, Index count, float* output) {
  apply<Function, Clamps>(operands, rounding, count, output, std::make_index_sequence<Arity>{});
}

struct Opcode {
  Program::Loop* loop;
  std::size_t arity;
  Program::Loop* clamping = nullptr;
};

template <auto Function, std::size_t Arity = 1>
constexpr Opcode opcode() {
  return {loop<Function, Arity, false>, Arity};
}

// For what an activation often follows.
template <auto Function, std::size_t Arity = 1>
constexpr Opcode clamping_opcode() {
  return {loop<Function, Arity, false>, Arity, loop<Function, Arity, true>};
}

GE_INLINE Vec copy(Vec x) { return x; }
GE_INLINE Vec negate(Vec x) { return -x; }
GE_INLINE Vec relu(Vec x) { return at_least(x, Vec{}); }
GE_INLINE Vec sign(Vec x) { return x > 0.0f ? splat(1.0f) : x < 0.0f ? splat(-1.0f) : x; }
GE_INLINE Vec add(Vec a, Vec b) { return a + b; }
GE_INLINE Vec subtract(Vec a, Vec b) { return a - b; }
GE_INLINE Vec multiply(Vec a, Vec b) { return a * b; }
GE_INLINE Vec divide(Vec a, Vec b) { return a / b; }
GE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
GE_INLINE Vec clip(Vec x, Vec low, Vec high) { return minimum(maximum(x, low), high); }
GE_INLINE Vec if_negative(Vec x, Vec then, Vec otherwise) { return x < 0.0f ? then : otherwise; }

// To int8, where a NaN becomes 0. The bounds ahead of the rounding keep it from being fused.
GE_INLINE Vec within_int8(Vec x) { return at_most(saturate(x, 128.0f), splat(127.0f)); }
GE_INLINE Vec quantize(Vec x, Vec scale, Vec offset) {
  const Vec whole = nearest_whole(at_most(at_least(x * scale, splat(-256.0f)), splat(255.0f)));
  return within_int8(whole + offset);
}
GE_INLINE Vec quantize_in_half(Vec x, Vec scale, Vec offset) {
  return nearest_whole(within_int8(round_to_half(round_to_half(x * scale) + offset)));
}

Vec power(Vec base, Vec exponent) {
  for (int lane = 0; lane < kLanes; ++lane) base[lane] = std::pow(base[lane], exponent[lane]);
  return base;
}

// For functions too rare to deserve a vector form.
template <float (*Function)(float)>
Vec scalar(Vec x) {
  return each_lane(x, Function);
}

const Opcode& find_opcode(const std::string& name) {
  static const std::map<std::string, Opcode> table = {
      {"copy", clamping_opcode<copy>()},
      {"neg", opcode<negate>()},
      {"abs", opcode<abs>()},
      {"sign", opcode<sign>()},
      {"relu", opcode<relu>()},
      {"hf32", opcode<round_to_hf32>()},
      {"sqrt", opcode<sqrt>()},
      {"exp", opcode<exp>()},
      {"expm1", opcode<expm1>()},
      {"sigmoid", opcode<sigmoid>()},
      {"tanh", opcode<tanh>()},
      {"softplus", opcode<softplus>()},
      {"erf", opcode<erf>()},
      {"log", opcode<scalar<::logf>>()},
      {"floor", opcode<scalar<::floorf>>()},
      {"ceil", opcode<scalar<::ceilf>>()},
      {"round", opcode<scalar<::rintf>>()},
      {"sin", opcode<scalar<::sinf>>()},
      {"cos", opcode<scalar<::cosf>>()},
      {"tan", opcode<scalar<::tanf>>()},
      {"asin", opcode<scalar<::asinf>>()},
      {"acos", opcode<scalar<::acosf>>()},
      {"atan", opcode<scalar<::atanf>>()},
      {"sinh", opcode<scalar<::sinhf>>()},
      {"cosh", opcode<scalar<::coshf>>()},
      {"add", clamping_opcode<add, 2>()},
      {"sub", opcode<subtract, 2>()},
      {"mul", clamping_opcode<multiply, 2>()},
      {"div", opcode<divide, 2>()},
      {"max", opcode<maximum, 2>()},
      {"min", opcode<minimum, 2>()},
      {"pow", opcode<power, 2>()},
      {"muladd", opcode<multiply_add, 3>()},
      {"quantize", opcode<quantize, 3>()},
      {"quantize_in_half", opcode<quantize_in_half, 3>()},
      {"gelu", opcode<gelu, 3>()},
      {"clip", opcode<clip, 3>()},
      {"if_negative", opcode<if_negative, 3>()},
  };
  const auto found = table.find(name);
  if (found == table.end()) throw std::invalid_argument("unknown opcode '" + name + "'");
  return found->second;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (char letter : text) {
    if (letter == separator)
      parts.emplace_back();
    else
      parts.back() += letter;
  }
  return parts;
}

}  // namespace

Program::Program(const std::string& text) {
  for (const std::string& line : split(text, '\n')) {
    const auto words = split(line, ' ');
    const Opcode& code = find_opcode(words[0]);
    require(words.size() == code.arity + 2, "an instruction has the wrong number of operands");
    Instruction instruction{words[0], code.loop, parse_rounding(words[1]), {}, 0};
    for (std::size_t i = 2; i < words.size(); ++i)
      instruction.sources.push_back(parse_source(words[i]));
    instructions_.push_back(std::move(instruction));
  }
  merge_clamps();
  assign_slots();
}

Program::Source Program::parse_source(const std::string& word) {
  const char kind = word.at(0);
  const auto number = std::stoul(word.substr(1));
  if (kind == 'c') {
    const auto pattern = static_cast<std::uint32_t>(number);
    float value;
    std::memcpy(&value, &pattern, sizeof value);
    return constant(value);
  }
  require((kind == 'i' && number < kMaxInputs) || (kind == 'r' && number < instructions_.size()),
          "an instruction names an operand that does not exist");
  if (kind == 'i') input_count_ = std::max(input_count_, static_cast<int>(number) + 1);
  return {kind, static_cast<int>(number)};
}

Program::Source Program::constant(float value) {
  constants_.insert(constants_.end(), kC0, value);
  return {'c', static_cast<int>(constants_.size() - kC0)};
}

std::vector<std::size_t> Program::last_uses() const {
  std::vector<std::size_t> last_use(instructions_.size());
  for (std::size_t line = 0; line < instructions_.size(); ++line)
    for (const Source& source : instructions_[line].sources)
      if (source.kind == 'r') last_use[source.index] = line;
  return last_use;
}

// A relu or a clip that has nothing to round takes the line before it into its own loop.
void Program::merge_clamps() {
  const std::vector<std::size_t> last_use = last_uses();
  for (std::size_t line = 1; line < instructions_.size(); ++line) {
    Instruction &before = instructions_[line - 1], &clamp = instructions_[line];
    Loop* const clamping = find_opcode(before.opcode).clamping;
    const auto [kind, index] = clamp.sources[0];
    const bool is_sole_reader = kind == 'r' && index + 1u == line && last_use[index] == line;
    const bool rounds = clamp.rounding != Rounding::kFloat;
    if (!clamping || !is_sole_reader || (rounds && clamp.rounding != before.rounding)) continue;
    const auto is_exact = [&](const Source& bound) {
      bool exact = false;
      if (bound.kind == 'c')
        with_rounding(clamp.rounding, [&](auto round) {
          exact = round(splat(constants_[bound.index]))[0] == constants_[bound.index];
        });
      return exact;
    };
    std::vector<Source> bounds(clamp.sources.begin() + 1, clamp.sources.end());
    if (clamp.opcode == "relu")
      bounds = {constant(0.0f), constant(kInfinity)};
    else if (clamp.opcode != "clip" || !std::all_of(bounds.begin(), bounds.end(), is_exact))
      continue;
    clamp.loop = clamping, clamp.rounding = before.rounding;
    clamp.sources = std::exchange(before.sources, {});
    clamp.sources.insert(clamp.sources.end(), bounds.begin(), bounds.end());
    before.loop = nullptr;
  }
}

// Results share tiles once they are dead, which keeps a long chain inside the L1 cache.
void Program::assign_slots() {
  const std::vector<std::size_t> last_use = last_uses();
  std::vector<std::size_t> busy_until;
  for (std::size_t line = 0; line < instructions_.size(); ++line) {
    auto slot = std::find_if(busy_until.begin(), busy_until.end(),
                             [&](std::size_t until) { return until <= line; });
    if (slot == busy_until.end()) slot = busy_until.emplace(slot);
    *slot = last_use[line];
    instructions_[line].slot = static_cast<int>(slot - busy_until.begin());
  }
  slot_count_ = static_cast<int>(busy_until.size());
}

void Program::run(const Operand* inputs, Index count, float* output) const {
  static thread_local Buffer buffer;
  float* const slots = buffer.reserve(slot_count_ * kTile);
  for (Index start = 0; start < count; start += kTile) {
    for (const Instruction& instruction : instructions_) {
      if (!instruction.loop) continue;
      Operand operands[4];
      Operand* operand = operands;
      for (const auto& [kind, index] : instruction.sources) {
        if (kind == 'r')
          *operand++ = {slots + instructions_[index].slot * kTile, false};
        else if (kind == 'c')
          *operand++ = {&constants_[index], true};
        else
          *operand++ =
              inputs[index].repeats ? inputs[index] : Operand{inputs[index].data + start, false};
      }
      const bool last = &instruction == &instructions_.back();
      instruction.loop(operands, instruction.rounding, std::min(kTile, count - start),
                       last ? output + start : slots + instruction.slot * kTile);
    }
  }
}

}  // namespace ge
