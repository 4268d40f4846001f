// HostConv: a convolution, a Program and optionally a pool, as one kernel in NC1HWC0.
// A thin x may be NCHW. Inputs: x, packed filter, bias, then the program's other inputs. Its input
// 0 is the fp32 sum.
#include <mutex>
#include <optional>

#include "cube/convolution.h"
#include "vector/pool.h"
#include "vector/program.h"

namespace ge {
namespace {

constexpr Index kFirstOperand = 3;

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

Span aligned(Span span, Index unit, Index limit) {
  span = span.within(limit);
  return Span{span.begin / unit * unit, ceil_div(span.end, unit) * unit}.within(limit);
}

// A rectangle of a plane that holds `all`.
void announce(const float* plane, const Rect& all, const Rect& rect, Upcoming& upcoming) {
  const Index band = rect.columns.size() == all.columns.size() ? rect.rows.size() : 1;
  for (Index y = rect.rows.begin; y < rect.rows.end; y += band)
    upcoming.add(plane + all.offset(y, rect.columns.begin), band * rect.columns.size() * kC0);
}

// The program's inputs besides the sum: whole tensors, or one value for each channel.
class Epilogue {
 public:
  Epilogue(const Program& program, Context& context, const Shape& shape)
      : program_(program), all_{{0, shape[2]}, {0, shape[3]}} {
    require(context.input_count() == kFirstOperand + program.input_count() - 1,
            "the program and the node differ in their inputs");
    for (Index i = kFirstOperand; i < context.input_count(); ++i) {
      const Image operand(context.input(i));
      const bool repeats = operand.plane_size() == kC0;
      require_shape({operand.batch == 1 ? shape[0] : operand.batch, operand.blocks,
                     repeats ? shape[2] : operand.height, repeats ? shape[3] : operand.width, kC0},
                    shape, "an operand of the fused kernel");
      operands_.push_back(operand);
    }
  }

  void announce(Index sample, Index block, const Rect& rect, Upcoming& upcoming) const {
    for (const Image& operand : operands_)
      if (operand.plane_size() > kC0)
        ge::announce(operand.plane(operand.batch == 1 ? 0 : sample, block), all_, rect, upcoming);
  }

  // Reads one block's sums over `rect`, and writes to a buffer that holds the rectangle `held`.
  void run(Index sample, Index block, const Rect& rect, const float* sums, float* target,
           const Rect& held) const {
    const Index band = rect.columns.size() == all_.columns.size() ? rect.rows.size() : 1;
    const Index x = rect.columns.begin;
    Operand inputs[Program::kMaxInputs];
    for (Index y = rect.rows.begin; y < rect.rows.end; y += band) {
      Operand* input = inputs;
      *input++ = {sums + rect.offset(y, x), false};
      for (const Image& operand : operands_) {
        const bool repeats = operand.plane_size() == kC0;
        const float* const plane = operand.plane(operand.batch == 1 ? 0 : sample, block);
        *input++ = {plane + (repeats ? 0 : all_.offset(y, x)), repeats};
      }
      program_.run(inputs, band * rect.columns.size() * kC0, target + held.offset(y, x));
    }
  }

 private:
  const Program& program_;
  Rect all_;
  std::vector<Image> operands_;
};

class HostConv final : public Kernel {
 public:
  explicit HostConv(const Attributes& attributes)
      : spec_(attributes, ""),
        program_(attributes.text("program")),
        channels_(attributes.integer("channels")),
        filters_(attributes.integer("filters")),
        groups_(attributes.integer("groups")) {
    require(groups_ > 0 && channels_ > 0 && filters_ > 0 && channels_ % groups_ == 0 &&
                filters_ % groups_ == 0,
            "the groups do not divide the channels");
    if (attributes.text("pool") != "none") pool_.emplace(attributes);
  }

  void run(Context& context) const override {
    const Image x(context.input(0),
                  channels_ < kC0 && groups_ == 1 && filters_ > 1 ? channels_ : 0);
    require(x.blocks == ceil_div(channels_, kC0), "the input has the wrong number of channels");
    const Window window = spec_.over(x.height, x.width);
    const Index blocks = ceil_div(filters_, kC0);
    const PackedWeights weights(context.input(1), blocks, window.taps() * (channels_ / groups_));
    const Tensor bias = context.input(2);
    require_shape(bias.shape, {blocks * kC0}, "the bias");
    const Convolution convolution{x, window, weights, bias.floats(), channels_, filters_, groups_};

    const Index height = window.rows.output, width = window.columns.output;
    const Epilogue epilogue(program_, context, {x.batch, blocks, height, width, kC0});
    // With no pool, a 1x1 window stands in: it maps each output to its own sum.
    const Window last =
        pool_ ? pool_->over(height, width)
              : Window{{1, 1, 1, 0, 0, height, height}, {1, 1, 1, 0, 0, width, width}};
    const Rect all = last.output();
    float* const y = context.output({x.batch, blocks, all.rows.end, all.columns.end, kC0});
    if (x.batch == 0) return;

    const auto algorithm = choose_algorithm(convolution);
    const Index unit = algorithm->alignment();
    // Overlapping pool windows make neighbouring tasks compute the same rows, so make tasks tall.
    const Index overlap = std::max<Index>(last.rows.extent() - last.rows.stride, 0);
    const Index least_rows = std::max({unit, last.rows.stride, 8 * overlap * unit});
    const Index area = algorithm->preferred_area();
    const Cut columns(all.columns.end, std::max<Index>(area / least_rows, 64) / last.columns.stride,
                      ceil_div(unit, last.columns.stride));
    const Cut rows(
        all.rows.end,
        std::max(least_rows, area / (columns.size * last.columns.stride)) / last.rows.stride,
        ceil_div(unit, last.rows.stride));
    const Index regions = rows.parts * columns.parts, panels = ceil_div(blocks, kTaskBlocks);

    context.parallel_for(x.batch * regions * panels, [&](Index task) {
      static thread_local Buffer buffer;
      const Index region = task / panels, first = task % panels * kTaskBlocks;
      const Rect outputs{rows.part(region % regions / columns.parts),
                         columns.part(region % columns.parts)};
      const Rect read = last.reads(outputs);
      Upcoming upcoming;
      const Work work{region / regions,
                      {aligned(read.rows, unit, height), aligned(read.columns, unit, width)},
                      Span{first, first + kTaskBlocks}.within(blocks),
                      region,
                      &upcoming};
      for (Index block = first; block < work.blocks.end; ++block) {
        epilogue.announce(work.sample, block, work.rect, upcoming);
        announce(y + (work.sample * blocks + block) * all.area() * kC0, all, outputs, upcoming);
      }
      float* sums = buffer.reserve(work.blocks.size() * work.rect.area() * kC0);
      if (work.rect.area() > 0) algorithm->compute(work, sums);
      for (Index block = first; block < work.blocks.end; ++block, sums += work.rect.area() * kC0) {
        float* const plane = y + (work.sample * blocks + block) * all.area() * kC0;
        epilogue.run(work.sample, block, work.rect, sums, pool_ ? sums : plane,
                     pool_ ? work.rect : all);
        if (pool_) pool_->run(last, sums, work.rect, outputs, plane);
      }
    });
  }

 private:
  std::unique_ptr<Algorithm> choose_algorithm(const Convolution& convolution) const {
    if (groups_ == channels_ && groups_ == filters_) return make_depthwise(convolution);
    if (suits_winograd(convolution)) {
      // The filter is a constant, and only some image sizes need its larger, transformed form.
      const std::lock_guard<std::mutex> lock(winograd_mutex_);
      if (!winograd_) winograd_.emplace(convolution);
      if (winograd_->finite) return make_winograd(convolution, *winograd_);
    }
    return make_direct(convolution);
  }

  WindowSpec spec_;
  Program program_;
  Index channels_, filters_, groups_;
  std::optional<Pool> pool_;
  mutable std::mutex winograd_mutex_;
  mutable std::optional<WinogradFilters> winograd_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostConv)
