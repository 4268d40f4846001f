// Convolution that skips the zeros of its input, which are most of what a Relu gives.
// The other terms are summed in the direct kernel's order.
#include <unistd.h>

#include <array>

#include "cube/convolution.h"

namespace ge {
namespace {

constexpr Index kBlocks = 8 / kBlockVecs, kMostDepth = kLanes == 8 ? 96 : 64;

// Every multiplication loads its weights, so a panel must stay in the L1 cache.
Index chunk_depth() {
  constexpr Index kPanelBytes = kMostDepth * kBlocks * kLineBytes;
  static const bool fits = std::max<Index>(sysconf(_SC_LEVEL1_DCACHE_SIZE), 32768) > kPanelBytes;
  return fits ? kMostDepth : kMostDepth / 2;
}

// The non-zero values of a rectangle of one sample, listed by chunk of channels, then by pixel.
struct Terms {
  SharedInput shared;
  Buffer values;
  std::vector<std::int32_t> places;  // in the chunk, times kC0
  std::vector<std::int32_t> starts;
  std::vector<Index> corners;  // the first pixel of each output's window
  Rect held;
};

struct Pass {
  const Terms& terms;
  const std::int32_t* starts;
  Panel panel;
  const float* initial;  // null: go on from what `sums` holds
  float* sums;
  Upcoming* upcoming;
};

template <int Blocks>
void accumulate(const Pass pass) {
  constexpr int kVecs = Blocks * kBlockVecs;
  const Index rows = pass.terms.corners.size();
  const float* const values = pass.terms.values.data();
  const std::int32_t* const places = pass.terms.places.data();
  const Index lines = chunk_depth() * pass.panel.step / kLineBytes;
  for (Index row = 0; row < rows; ++row) {
    const auto place = [&](int vec) {
      return pass.sums + (vec / kBlockVecs * rows + row) * kC0 + vec % kBlockVecs * kLanes;
    };
    if (row < lines) {
      Lines weights{pass.panel.next, pass.panel.stream_stride, Blocks};
      weights.first += row * kLineBytes;
      GE_UNROLLED_FOR (int b = 0; b < Blocks; ++b) weights.fetch_next();
    } else {
      pass.upcoming->fetch<8>();
    }
    Vec sums[kVecs];
    GE_UNROLLED_FOR (int v = 0; v < kVecs; ++v)
      sums[v] = load(pass.initial ? pass.initial + v * kLanes : place(v));
    const std::int32_t* const list = pass.starts + pass.terms.corners[row];
    for (Index term = list[0], end = list[1]; term < end; ++term) {
      const Vec x = splat(values[term]);
      const float* weights = pass.panel.data + Index{places[term]} * Blocks;
      asm("" : "+r"(weights));  // one base register: indexed loads are slower
      GE_UNROLLED_FOR (int v = 0; v < kVecs; ++v) sums[v] += x * load(weights + v * kLanes);
    }
    GE_UNROLLED_FOR (int v = 0; v < kVecs; ++v) store(place(v), sums[v]);
  }
}

template <std::size_t... I>
constexpr auto accumulators(std::index_sequence<I...>) {
  return std::array{&accumulate<I + 1>...};
}

constexpr auto kAccumulate = accumulators(std::make_index_sequence<kBlocks>{});

// A stride larger than the window leaves some positions out.
bool is_read(const WindowAxis& axis, Index position) {
  return position >= 0 && position < axis.input &&
         (axis.stride <= axis.extent() ||
          (position + axis.pad_begin) % axis.stride < axis.extent());
}

class Sparse final : public Algorithm {
 public:
  explicit Sparse(const Convolution& c) : c_(c) {}

  Index preferred_area() const override { return 256; }
  Index task_blocks() const override { return kBlocks; }
  Index least_blocks() const override { return kBlocks; }

  void compute(const Work& work, float* sums) const override {
    static thread_local Terms terms;
    if (terms.shared.is_stale(call_, work.region))
      c_.x.plane(work.sample, 0).with([&](auto* image) { list(work, image, terms); });
    alignas(64) float scratch[kMostDepth * kBlocks * kC0];
    const Index blocks = work.blocks.size(), width = terms.held.columns.size();
    const float* initial = c_.bias + work.blocks.begin * kC0;
    const WindowAxis &rows = c_.window.rows, &columns = c_.window.columns;
    for (Index tap = 0; tap < c_.window.taps(); ++tap) {
      const Index shift =
          tap / columns.kernel * rows.dilation * width + tap % columns.kernel * columns.dilation;
      for (Index channel = 0; channel < c_.channels; channel += depth_, initial = nullptr) {
        const Panel panel = c_.weights.panel(work.blocks.begin, blocks, tap * c_.channels + channel,
                                             std::min(depth_, c_.channels - channel), scratch);
        const std::int32_t* const starts = &terms.starts[channel / depth_ * terms.held.area()];
        kAccumulate[blocks - 1]({terms, starts + shift, panel, initial, sums, work.upcoming});
      }
    }
  }

 private:
  template <class Element>
  void list(const Work& work, const Element* image, Terms& terms) const {
    const Rect held = terms.held = c_.window.reads(work.rect);
    const Index most = held.area() * c_.channels + kLanes;
    float* const values = terms.values.reserve(most);
    if (Index(terms.places.size()) < most) terms.places.resize(most);
    terms.starts.resize(ceil_div(c_.channels, depth_) * held.area() + 1);
    std::int32_t *const places = terms.places.data(), *start = terms.starts.data();
    const Index plane_size = c_.x.plane_size();
    const float zero = c_.x.offset;
    Index count = 0;
    for (Index channel = 0; channel < c_.channels; channel += depth_) {
      const Index depth = std::min(depth_, c_.channels - channel);
      const Element* const plane = image + channel / kC0 * plane_size;
      for (Index y = held.rows.begin; y < held.rows.end; ++y) {
        const bool row_is_read = is_read(c_.window.rows, y);
        for (Index x = held.columns.begin; x < held.columns.end; ++x) {
          *start++ = count;
          if (!row_is_read || !is_read(c_.window.columns, x)) continue;
          const Element* const pixel = plane + (y * c_.x.width + x) * kC0;
          for (Index i = 0; i < depth; i += kLanes)
            count += keep_nonzero(load(pixel + i / kC0 * plane_size + i % kC0) - zero, int(i * kC0),
                                  values + count, places + count);
        }
      }
    }
    *start = count;
    if (c_.x.is_hf32) copy_as_hf32(values, count, values);
    terms.corners.clear();
    for (Index y = 0; y < work.rect.rows.size(); ++y)
      for (Index x = 0; x < work.rect.columns.size(); ++x)
        terms.corners.push_back(y * c_.window.rows.stride * held.columns.size() +
                                x * c_.window.columns.stride);
  }

  const Convolution& c_;
  const Index depth_ = chunk_depth();
  const std::uint64_t call_ = SharedInput::new_call();
};

}  // namespace

bool suits_sparse(const Convolution& c) {
  // A wide window would have each task list many pixels that it never reads.
  for (const WindowAxis& axis : {c.window.rows, c.window.columns})
    if (axis.extent() > 9 || axis.stride > 4) return false;
  return c.groups == 1 && c.channels % kC0 == 0 && c.filter_blocks() >= kBlocks &&
         c.x.blocks * c.x.plane_size() < INT32_MAX;
}

float density(const Convolution& c, Index sample) {
  constexpr Index kProbes = 128;
  const Index size = c.x.blocks * c.x.height * c.x.width;
  const Values data = c.x.plane(sample, 0);
  Index count = 0;
  for (Index probe = 0; probe < kProbes; ++probe) {
    // Steps of the golden ratio spread evenly, and keep in step with no row or plane.
    const Index place = static_cast<Index>(size * (probe * 40503 % 65536) / 65536);
    float pixel[kC0];
    copy_values(data + place * kC0, kC0, pixel);
    for (float value : pixel) count += value != c.x.offset;
  }
  return static_cast<float>(count) / (kProbes * kC0);
}

std::unique_ptr<Algorithm> make_sparse(const Convolution& convolution) {
  return std::make_unique<Sparse>(convolution);
}

}  // namespace ge
